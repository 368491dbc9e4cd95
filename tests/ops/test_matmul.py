import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.ops import xla
from numfmt.quant.scheme import NAMED_SCHEMES
from tests.support import normal, on_every_jax, relative_error

SCHEMES = {
    **NAMED_SCHEMES,
    "e5m2": nf.get_scheme("fp8", element="e5m2"),
    "e3m2": nf.get_scheme("mxfp6", element="e3m2"),
    "fnuz": nf.get_scheme("fp8", element="float8_e4m3fnuz"),
    "int3": nf.Scheme("int3", block=32),
    "int4-symmetric": nf.get_scheme("int4", block=32, symmetric=True),
    "int8-zero-point": nf.get_scheme("int8", symmetric=False),
    "odd-block": nf.get_scheme("int4", block=7),
    "nvfp4-32": nf.get_scheme("nvfp4", block=32),
}


def exact(x, q):
    return np.asarray(x).astype(np.float64) @ np.asarray(nf.dequantize(q), np.float64)


@pytest.mark.parametrize("device", ["default", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", on_every_jax(SCHEMES, "nvfp4", "int4", "fp8", "nf4"))
@pytest.mark.sampled(8)
def test_every_scheme_matches_float64(name, device):
    q = nf.quantize(normal(150, 203), SCHEMES[name]).T
    xs = normal(1, 203, seed=1), normal(9, 203, seed=1)
    for implementation, tolerance in ("xla", 1e-6), (None, 1e-4):
        prepared = nf.prepare(q, implementation)
        assert prepared.shape == q.shape
        multiply = jax.jit(lambda w, used=implementation: [nf.matmul(x, w, used) for x in xs])
        for x, y in zip(xs, multiply(prepared), strict=True):
            assert relative_error(y, exact(x, q)) < tolerance


@pytest.mark.parametrize("name", ["int4", "nvfp4", "nf4"])
def test_xlas_forms_for_each_platform_and_row_count(name):
    q, x = nf.quantize(normal(20, 300), name).T, normal(70, 300, seed=1)
    cases = (3, True), (1, False), (3, False), (70, False)
    forms = jax.jit(lambda w: [xla.product(x[:rows], w, cpu) for rows, cpu in cases])
    for y in forms(nf.prepare(q, "xla")._layout):
        assert relative_error(y, exact(x[: len(y)], q)) < 1e-6


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((40,), (40,)),
        ((3, 40), (40,)),
        ((40,), (40, 5)),
        ((2, 3, 40), (40, 5)),
        ((40,), (2, 40, 5)),
        ((3, 40), (2, 40, 5)),
        ((2, 3, 40), (2, 40, 5)),
        ((4, 1, 3, 40), (2, 40, 5)),
        ((4, 2, 3, 40), (4, 1, 40, 5)),
        ((3, 2, 3, 40), (1, 2, 40, 5)),
    ],
)
def test_shapes_follow_jnp_matmul(x_shape, w_shape):
    q = nf.quantize(normal(*w_shape), "nvfp4", axis=max(-2, -len(w_shape)))
    x = normal(*x_shape, seed=1)
    assert relative_error(nf.matmul(x, q), exact(x, q)) < 1e-4
    assert relative_error(nf.matmul(x, q, "xla"), exact(x, q)) < 1e-5


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 32, 4), (2, 0, 4), (2, 32, 0)])
def test_empty_operands(rows, inputs, outputs):
    w = normal(inputs, outputs)
    weights = [nf.quantize(w, name, axis=0) for name in ("int4", "fp8-block", "fp8-tensor")]
    weights.append(nf.lossless.compress(w.astype(jnp.bfloat16)))
    for each in *weights, *map(nf.prepare, weights):
        y = nf.matmul(normal(rows, inputs), each)
        np.testing.assert_array_equal(y, np.zeros((rows, outputs), np.float32), strict=True)


@pytest.mark.compiler
class Transformations(chex.TestCase):
    implementation, tolerance = "xla", 1e-6

    def setUp(self):
        self.matmul = functools.partial(nf.matmul, implementation=self.implementation)
        self.q, self.x = nf.quantize(normal(130, 64), "int4").T, normal(3, 64, seed=1)

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_result_has_the_dtype_of_the_activations(self):
        x = jnp.asarray(self.x, jnp.bfloat16)
        y = self.variant(self.matmul)(x, self.q)
        chex.assert_type(y, jnp.bfloat16)
        assert relative_error(y, exact(x, self.q)) < 2**-8

    @chex.variants(with_jit=True, without_jit=True)
    def test_quantized_activations(self):
        x = nf.quantize(self.x, "fp8")
        y = self.variant(self.matmul)(x, self.q)
        assert relative_error(y, exact(nf.dequantize(x), self.q)) < self.tolerance

    @chex.variants(with_jit=True, without_jit=True)
    def test_gradients(self):
        for x in self.x, self.x[:1]:
            gradient = self.variant(jax.grad(lambda x, w: (self.matmul(x, w) ** 2).sum()))(
                x, self.q
            )
            assert relative_error(gradient, exact(2 * exact(x, self.q), self.q.T)) < self.tolerance

    @chex.variants(with_jit=True, without_jit=True)
    def test_vmap_over_either_operand(self):
        stack = jax.vmap(lambda w: nf.quantize(w, "nvfp4", axis=0))(normal(3, 64, 5))
        by_row = self.variant(jax.vmap(self.matmul, (0, None)))(
            self.x, nf.prepare(self.q, self.implementation)
        )
        both = self.variant(jax.vmap(self.matmul))(self.x, nf.prepare(stack, self.implementation))
        assert relative_error(by_row, exact(self.x, self.q)) < self.tolerance
        assert relative_error(both, exact(self.x[:, None], stack)[:, 0]) < self.tolerance

    def test_scan_over_a_stack_and_vmap_of_int8_activations(self):
        stack = jax.vmap(lambda w: nf.quantize(w, "int8", axis=0))(normal(3, 64, 64))
        step = lambda x, w: (self.matmul(x, w), None)  # noqa: E731
        y = jax.lax.scan(step, self.x, nf.prepare(stack, self.implementation))[0]
        expected = functools.reduce(np.matmul, np.float64(nf.dequantize(stack)), self.x)
        assert relative_error(y, expected) < self.tolerance
        rows = jax.vmap(lambda row: self.matmul(nf.quantize(row, "int8"), self.q))(self.x)
        assert relative_error(rows, exact(nf.fake_quantize(self.x, "int8"), self.q)) < 1e-6


class TransformationsByDefault(Transformations):
    implementation, tolerance = None, 1e-4


def test_a_permuted_weight():
    q = nf.quantize(normal(5, 64), nf.get_scheme("int4", block=16))
    order = np.random.default_rng(0).permutation(64)
    q = nf.QArray.from_codes(q.codes, q.scale, q.scheme, zero_point=q.zero_point, permutation=order)
    x = normal(2, 64)
    assert relative_error(nf.matmul(x, q.T, "xla"), exact(x, q.T)) < 1e-6
    assert relative_error(nf.matmul(x, q.T), exact(x, q.T)) < 1e-4


@pytest.mark.parametrize("name", ["bf16", "fp8", "int4", "nvfp4", "mxfp8", "nf4"])
def test_nan_in_a_weight_reaches_its_output_only(name):
    w = normal(150, 203)
    w[2, 5] = np.nan
    q = nf.quantize(w, name).T
    cases = [(rows, implementation) for rows in (1, 9) for implementation in ("xla", None)]
    for y in jax.jit(lambda q: [nf.matmul(normal(rows, 203), q, how) for rows, how in cases])(q):
        np.testing.assert_array_equal(np.isnan(y), np.tile(np.arange(150) == 2, (len(y), 1)))


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["nvfp4", "int8", "nf4"])
@pytest.mark.parametrize(("rows", "implementation"), [(1, "xla"), (8, "xla"), (8, None)])
def test_few_rows_never_build_the_dense_matrix(name, rows, implementation):
    q = jax.eval_shape(lambda: nf.quantize(jnp.zeros((4096, 4096)), name).T)
    w = jax.eval_shape(lambda q: nf.prepare(q, implementation), q)
    compiled = jax.jit(nf.matmul).lower(normal(rows, 4096), w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 * 4 / 3


def test_mistakes_name_the_fix():
    q = nf.quantize(normal(32, 32), "nvfp4")
    with pytest.raises(ValueError, match=r"pass w\.T"):
        nf.matmul(normal(32), q)
    with pytest.raises(ValueError, match="cannot multiply"):
        nf.matmul(normal(31), q.T)
    with pytest.raises(TypeError, match="quantize it first"):
        nf.matmul(normal(32), normal(32, 32))
    with pytest.raises(TypeError, match="must be floats"):
        nf.matmul(np.ones(32, np.int32), q.T)


@pytest.mark.compiler
def test_a_loop_does_not_hoist_the_decoded_weight():
    w = nf.prepare(nf.quantize(normal(1024, 1024), "nvfp4").T, "xla")
    loop = jax.jit(lambda x, w, n: jax.lax.fori_loop(0, n, lambda _, x: nf.matmul(x, w), x))
    compiled = loop.lower(jnp.ones(1024), w, 5).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 1024


def test_weights_side_by_side():
    parts = [nf.quantize(normal(n, 70, seed=n), "nvfp4").T for n in (5, 9)]
    x = normal(1, 70)
    expected = np.hstack([exact(x, part) for part in parts])
    assert relative_error(nf.matmul(x, nf.prepare(parts, "xla")), expected) < 1e-6
    assert relative_error(nf.matmul(x, nf.prepare([*map(nf.prepare, parts)])), expected) < 1e-4
    with pytest.raises(ValueError, match="share a scheme"):
        nf.prepare([parts[0], nf.quantize(normal(5, 70), "int8").T])
