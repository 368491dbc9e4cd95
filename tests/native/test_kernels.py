"""Each native kernel against float64 or its JAX form, on ragged shapes."""

import functools
import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import numfmt as nf
from numfmt.llm.layers import kernels
from numfmt.lossless import archive
from numfmt.native import library
from numfmt.testing import assert_bit_identical
from tests.lossless.samples import weights
from tests.support import normal, relative_error

pytestmark = pytest.mark.usefixtures("native")
INPUTS, OUTPUTS = 555, 37  # more than a slab, and than a panel
# Between them: every decoder, plane width, type of scale and kind of block.
SCHEMES = {
    "nvfp4": "nvfp4",
    "int4": "int4",
    "nf4": "nf4",
    "fp8": "fp8",
    "mxfp6": "mxfp6",
    "bf16": "bf16",
    "fp16": "fp16",
    "int8": nf.get_scheme("int8", block=32, scale_format="fp16"),
    "int7": nf.Scheme("int7", block=24, symmetric=False, scale_format="e5m2"),
    "table": nf.Scheme(nf.TableFormat(np.linspace(-1, 1, 8) ** 5), block=48),
    "fnuz": nf.get_scheme("fp8", element="float8_e4m3fnuz"),
    "e5m6": nf.Scheme("e5m6", scale_format=None),
    "q2_k": "q2_k",
    "q3_k": "q3_k",
    "q4_k": "q4_k",
    "q5_1": "q5_1",
    "q6_k": "q6_k",
    "offsets": nf.Scheme("int6", block=24, scale_format="bf16", offsets=True),
    "nf4 offsets": nf.get_scheme("nf4", offsets=True),
}
native_matmul = functools.partial(nf.matmul, implementation="native")


def run_all():
    """Every test here, for another build of the kernels."""
    for name, test in inspect.getmembers(sys.modules[__name__], inspect.isfunction):
        marks = [mark for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize"]
        for arguments in (
            [[case] for case in marks[0].args[1]] if marks else [[]]
        ) * name.startswith("test_"):
            test(*arguments)


@functools.cache
def stored(name):
    """A weight, and its values in float64."""
    if name in ("fixed", "tiered"):
        c = nf.lossless.compress(w := weights(OUTPUTS, INPUTS), name)
        assert c.layout == name
        return c.T, w.astype(float).T
    q = nf.quantize(normal(OUTPUTS, INPUTS), SCHEMES[name], implementation="xla").T
    return q, np.float64(nf.dequantize(q))


def products(xs, w):
    """In one compilation."""
    return jax.jit(lambda xs, w: [native_matmul(x, w) for x in xs])(xs, nf.prepare(w, "native"))


@pytest.mark.parametrize("name", [*SCHEMES, "fixed", "tiered"])
def test_products_match_float64(name):
    w, exact = stored(name)
    x = normal(21, INPUTS, seed=1) + 3  # a mean shows any bias in a decoder
    xs = [x[:1], x[:2], x[:7], x[:13], x[:1].astype(jnp.bfloat16), x[:20].astype(jnp.bfloat16)]
    for x, y in zip(xs, products(xs, w), strict=True):
        assert y.dtype == x.dtype
        assert relative_error(y, x.astype(float) @ exact) < (6e-5 if x.itemsize == 4 else 2**-8)


@pytest.mark.parametrize("name", ["nvfp4", "int4", "int8", "nf4", "fp8", "q2_k"])
def test_int8_activations_take_no_further_rounding(name):
    w, exact = stored(name)
    codes = np.random.default_rng(0).integers(-128, 128, (11, INPUTS), np.int8)
    codes[0] = -128  # the largest sums
    xs = [
        nf.QArray.from_codes(
            codes[:rows], np.exp(normal(rows, blocks)), nf.get_scheme("int8", block=block)
        )
        for rows, block, blocks in ((1, "channel", 1), (3, 48, 12), (11, "channel", 1))
    ]
    assert "integer dot" in nf.choose_implementation(xs[0], w).reason
    for x, y in zip(xs, products(xs, w), strict=True):
        expected = np.float64(nf.dequantize(x)) @ exact
        assert relative_error(y, expected) < 1e-6


@pytest.mark.parametrize("name", ["nvfp4", "nf4", "int8"])
def test_outliers_do_not_drown_the_other_inputs(name):
    w, x = normal(OUTPUTS, INPUTS), normal(9, INPUTS, seed=1)
    w[:, ::50], x[:, ::50] = 0, x[:, ::50] * np.float32([1e4] * 8 + [1e12])[:, None]
    q = nf.quantize(w, SCHEMES[name], implementation="xla").T
    for y in products([x[:1], x], q):
        for row, expected in zip(y, np.float64(x) @ np.float64(nf.dequantize(q)), strict=False):
            assert relative_error(row, expected) < 1e-4


@pytest.mark.parametrize("name", ["int8", "int4", "nvfp4"])
def test_large_inputs_that_meet_zeros_do_not_drown_the_others(name):
    w, x = normal(OUTPUTS, INPUTS), normal(9, INPUTS, seed=1)
    w[:, ::2] = 0
    x[-1] = np.abs(x[-1])  # large sums, from which the zero point must come off exactly
    x[:, ::2] *= np.float32([100, 5, 10, 30, 1e3, 1e4, 1e8, 1e20, 1e4])[:, None]
    q = nf.quantize(w, SCHEMES[name], implementation="xla").T
    expected = np.float64(x) @ np.float64(nf.dequantize(q))
    one, few, many = products([x[:1], x[-3:], x], q)
    for ours, theirs in zip([*one, *few, *many], expected[np.r_[0, 6:9, :9]], strict=True):
        assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("name", ["int8", "nvfp4", "q4_k"])
def test_an_identity_gives_back_each_input(name):
    x = normal(9, 64) * np.exp(8 * normal(9, 64, seed=1))
    x[0], x[1] = np.pad([100001, 2e5, 3e5, 1], (0, 60)), normal(64)
    q = nf.quantize(np.eye(64, dtype=np.float32), SCHEMES[name], implementation="xla").T
    expected = np.float64(x) @ np.float64(nf.dequantize(q))
    for y in products([x[:1], x], q):
        np.testing.assert_allclose(y, expected[: len(y)], rtol=4e-5)


@pytest.mark.parametrize("name", ["int4", "nvfp4", "int7", "q4_k", "offsets"])
def test_a_panels_norm_is_that_of_its_weights(name):
    w, exact = stored(name)
    layout = nf.prepare(w, "native")._layout
    panels = np.split(exact, range(layout.granule, OUTPUTS, layout.granule), 1)
    expected = [max(np.linalg.norm(each), np.linalg.norm(each.sum(0))) for each in panels]
    np.testing.assert_allclose(layout.weight.norms[:, 0], expected, rtol=1e-4)


def test_sums_that_cancel_or_whose_errors_agree():
    signs = np.float32(np.sign(normal(OUTPUTS, 256)))
    balanced, every_other = np.hstack([signs, -signs]), np.tile(np.float32([0, 1]), (OUTPUTS, 256))
    offset, constant = 100 + normal(1, 512), np.tile(np.float32([[10.3, 0.1]]), 256)
    for w, x in (balanced, offset), (every_other, constant):
        q = nf.quantize(w, "int8", implementation="xla").T
        expected = np.float64(x) @ np.float64(nf.dequantize(q))
        assert relative_error(products([x], q)[0], expected) < 1e-4


@pytest.mark.parametrize("name", ["int4", "nf4", "fp8", "q4_k"])
def test_nan_and_infinity_reach_their_rows_only(name):
    w, exact = stored(name)
    x = normal(9, INPUTS, seed=1)
    x[0, 3], x[1, -1], x[2, 70], x[3] = np.nan, np.inf, -np.inf, 0
    x[4], x[5] = x[4] * 1e-30, x[5] * 1e25
    with np.errstate(invalid="ignore"):
        expected = np.einsum("rk,kn->rn", np.float64(x), exact)
    for y in products([x[:4], x], w):
        np.testing.assert_array_equal(y[:4], expected[:4])
    assert all(relative_error(y[row], expected[row]) < 1e-4 for row in range(4, 9))


@pytest.mark.parametrize("name", ["nvfp4", "tiered"])
def test_many_rows_and_panels_share_threads(name):
    w = weights(290, 96)
    w = nf.quantize(w, name).T if name == "nvfp4" else nf.lossless.compress(w, name).T
    exact = np.float64(nf.dequantize(w) if name == "nvfp4" else nf.lossless.decompress(w))
    x = normal(700 if name == "nvfp4" else 9, 96, seed=1)
    assert relative_error(native_matmul(x, nf.prepare(w)), x @ exact) < 6e-5


def hostile(columns):
    """Rows of every size, ties, any bits, zeros, the ends of the range, NaN and infinity."""
    rng = np.random.default_rng(0)
    x = np.float32(normal(64, columns) * 2.0 ** np.r_[-12:12, rng.integers(-140, 125, 40)][:, None])
    x[40:48], x[48:52] = (
        rng.integers(-48, 49, (8, columns)) / 8,
        rng.integers(0, 2**32, (4, columns), "u4").view("f4"),
    )
    x[52], x[53], x[54], x[55] = 0, -0.0, abs(x[12]), -abs(x[12])
    x[56:62, 5], x[61, 6] = (np.nan, -np.nan, np.inf, -np.inf, -3.4028e38, 3.4e38), -3.4e38
    return x


QUANTIZED = [
    *map(nf.get_scheme, ["nvfp4", "mxfp4", "fp8", "int8", "int4", "nf4"]),
    nf.Scheme("e3m2", block=16, scale_format="fp16"),
    nf.Scheme("int3", block=48, scale_format="e8m0", symmetric=False),
]


@functools.cache
def quantized_in_jax(scheme):
    with np.errstate(invalid="ignore"):
        inputs = [hostile(203), hostile(203).astype(jnp.bfloat16)]
    inputs += [np.repeat(normal(3, 1088), 64, 0)[:64] * np.float32(1e-3)] * scheme.two_level
    return inputs, [nf.quantize(x, scheme, implementation="xla") for x in inputs]


@pytest.mark.compiler
@pytest.mark.parametrize(
    "scheme", QUANTIZED, ids=lambda scheme: scheme.element.name + str(scheme.block)
)
def test_quantize_gives_the_bits_of_the_jax_form(scheme):
    for x, expected in zip(*quantized_in_jax(scheme), strict=True):
        assert_bit_identical(nf.quantize(x, scheme, implementation="native"), expected)


@functools.cache
def rounded_stochastically_in_jax(name):
    return rounded_stochastically(name, "xla")


def rounded_stochastically(name, implementation):
    scheme = nf.get_scheme(name, scale="ceil")
    options = {"rounding": "stochastic", "implementation": implementation}
    keys = jax.random.split(jax.random.key(0))
    stack = hostile(203).reshape(2, 32, -1)
    return jax.jit(jax.vmap(lambda x, key: nf.quantize(x, scheme, key=key, **options)))(stack, keys)


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "int4"])
def test_stochastic_quantize_under_the_ceil_rule_gives_the_bits_of_the_jax_form(name):
    actual = rounded_stochastically(name, "native")
    assert_bit_identical(actual, rounded_stochastically_in_jax(name))


@pytest.mark.parametrize("shape", [(45, 403), (20001, 1), (5, 4099)])
def test_archives_decode_with_and_without_the_kernel(shape):
    w = (normal(*shape) * np.exp(normal(shape[0], 1, seed=1) / 4)).astype(jnp.bfloat16)
    w.flat[[0, 77, -1]] = 0, np.inf, -1e30  # too far from the rest for a symbol
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(archive, "_WORTH_THE_SPEED", 1.1)  # its table is much of so small a piece
        code, parts = archive.encode(w)
    assert code == "huffman" and len(parts[-1]) >= 8
    assert_bit_identical(archive.decode(code, parts, shape, w.dtype), w)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "why_not", lambda warn: "off")
        assert_bit_identical(archive.decode(code, parts, shape, w.dtype), w)
    noise = parts[1][:-2000] + b"\xff" * 2000  # codes that run on past the stream's end
    assert archive.decode(code, [parts[0], noise, *parts[2:]], shape, w.dtype).shape == shape


def test_rms_norm_matches_float64():
    x, norm = normal(3, 45), kernels.RMSNorm(45, dtype=jnp.float32, rngs=nnx.Rngs(0))
    norm.scale.set_value(scale := jnp.asarray(normal(45, seed=1), jnp.bfloat16))
    expected = x / np.sqrt(np.mean(np.float64(x) ** 2, 1, keepdims=True) + 1e-6) * np.float64(scale)
    assert relative_error(norm(jnp.asarray(x)), expected) < 2e-7
