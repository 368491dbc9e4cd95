import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numfmt as nf
from tests.support import normal, on_every_jax, relative_error
from tests.tracing import models
from tests.tracing.models import MODELS, decoded, jitted

pytestmark = pytest.mark.filterwarnings("error:.*(decoded for|left alone)")


def served(apply, **options):
    return nf.transform(apply, implementation="xla", **options)


@pytest.mark.parametrize("name", on_every_jax(MODELS, "control_flow", "ragged_experts"))
def test_packed_weights_give_what_decoded_ones_do(name):
    apply, params, x = MODELS[name]()
    small = nf.quantize_tree(params, "nvfp4", like=(apply, x))
    expected = jitted(apply, decoded(small), x)
    assert relative_error(jitted(served(apply), small, x), expected) < 1e-5
    fast = nf.transform(apply)
    assert relative_error(jitted(fast, fast.prepare(small, x), x), expected) < 2e-3
    assert all("dot_" in name for name in fast.coverage(small, x).left_alone)


def test_blocks_run_over_every_contracted_axis(tmp_path):
    params = normal(2, 16, 32)
    q = nf.quantize_tree(
        params, "int8", like=(lambda w, x: jnp.einsum("thd,hdo->to", x, w), normal(1, 2, 16))
    )
    flat = nf.quantize(params.reshape(32, 32), "int8", 0)
    nf.checkpoints.save(tmp_path / "a", {"q": q})
    for each in q, nf.checkpoints.load(tmp_path / "a")["q"], flat.reshape(2, 16, 32):
        assert each.nbytes == flat.nbytes and each[..., 3:].shape == (2, 16, 29)
        np.testing.assert_array_equal(each, np.asarray(flat).reshape(2, 16, 32))
    with pytest.raises(ValueError, match="run over 2 axes"):
        nf.matmul(normal(16), q)


@pytest.mark.parametrize("axis", [0, 1])
def test_blocks_along_one_contracted_axis_of_two(axis):
    def apply(w, x):
        return jnp.einsum("dth,hdo->ot", x, w)

    q, x = nf.quantize(normal(4, 8, 5), "int8", axis), normal(8, 3, 4)
    assert relative_error(served(apply)(q, x), apply(np.asarray(q), x)) < 1e-5


def test_lossless_leaves_and_stacks():
    apply, params, x = models.scanned_stack()
    halves = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)

    def compressed(w):
        return nf.lossless.compress(w) if w.ndim == 2 else nf.lossless.stack([*map(compressed, w)])

    small = jax.tree.map(compressed, halves)
    expected = apply(jax.tree.map(jnp.float32, halves), x)
    assert relative_error(jax.jit(served(apply))(small, x), expected) < 1e-5
    assert served(apply).coverage(small, x).flops == 1


def test_nothing_is_decoded_in_silence():
    q, x = nf.quantize(normal(32, 32), "int4", 0), normal(2, 32)
    with pytest.raises(ValueError, match=r"product w: .*like=\(apply, x\)"):
        served(lambda p, x: x @ p["w"].T)({"w": q}, x)
    for apply, cause in (
        (lambda w, x: x @ w @ w.T, "axis"),
        (lambda w, x: x @ jnp.tanh(w), "computed"),
    ):
        with pytest.warns(UserWarning, match=f"params is decoded for its product: .*{cause}"):
            assert relative_error(served(apply)(q, x), apply(np.asarray(q), x)) < 1e-5
    assert served(lambda w, x: x @ w @ w.T).coverage(q, x).flops == 0.5
    np.testing.assert_array_equal(served(lambda w: w.max())(q), np.asarray(q).max())


def test_a_lookup_out_of_range_is_nan_as_in_jax():
    q, ids = nf.quantize(normal(5, 16), "int8"), np.array([[4, -1, 7]])
    np.testing.assert_array_equal(
        served(lambda w, i: jnp.take(w, i, 0))(q, ids), jnp.take(np.asarray(q), ids, 0)
    )


def test_activations_while_loops_and_bfloat16():
    def apply(params, x):
        return lax.while_loop(
            lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] @ c[2], c[2]), (0, x, params)
        )[1]

    q, x = nf.quantize(normal(32, 32), "int8", 0), normal(4, 32)
    expected = np.float64(nf.quantize(x, "fp8")) @ np.asarray(q)
    assert relative_error(served(apply, activations="fp8")(q, x), expected) < 1e-5
    assert served(apply)(q, x.astype(jnp.bfloat16)).dtype == jnp.bfloat16


def test_a_custom_rule_still_gives_the_gradient():
    q, x = nf.quantize(normal(32, 8), "int8", 0), normal(4, 32)
    found = jax.grad(lambda x: served(lambda w, x: models.doubled_gradient(x, w))(q, x).sum())(x)
    assert relative_error(found, np.tile(2 * np.asarray(q).sum(1), (4, 1))) < 1e-5


@pytest.mark.compiler
def test_no_weight_is_held_dense_forward_or_backward():
    def apply(params, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0].sum()

    x, size = jnp.ones((8, 4096)), 4 * 4096 * 4096
    small = jax.eval_shape(
        lambda: nf.quantize_tree(jnp.ones((4, 4096, 4096)), "int4", like=(apply, x))
    )
    adapters = nf.init_lora(small, 4, jax.random.key(0), like=(apply, x))
    step = jax.grad(lambda adapters, small: nf.transform(apply)(nf.with_lora(small, adapters), x))
    for function, arguments in (nf.transform(apply), (small, x)), (step, (adapters, small)):
        assert (
            jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
            < size
        )
