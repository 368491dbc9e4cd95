"""Each kind of work on awkward input: NumPy float64, odd and empty shapes, and x64 mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import numfmt as nf
from tests.llm.tiny import save_model
from tests.support import normal

X = normal(5, 33).astype(np.float64)
HALF = normal(16, 100).astype(jnp.bfloat16)
ROWS = ([1], [1]), ([], [])


def trained(x, _):
    def loss(w, state):
        y, state = nf.training.dot_general(x, w, ROWS, state=state)
        return y.sum(), state

    return nf.training.value_and_grad(loss)(x, nf.DelayedScaling(4).init_dot())


def layer(x, _):
    linear = nnx.Linear(33, 5, kernel_init=lambda *_: jnp.float32(X.T), rngs=nnx.Rngs(0))
    return nf.nn.quantize_model(nnx.Sequential(linear), "int4", activations="int8")(x)


def stored(x, folder):
    nf.checkpoints.save(folder / "a b", {"w": nf.quantize(x, "int4")}, force=True)
    return nf.dequantize(nf.checkpoints.load(folder / "a b")["w"])


def generated(_, folder):
    return nf.llm.generate(nf.llm.load_model(save_model(folder / "a model")), [[1, 2, 3]], 3)


WORK = {
    "round": lambda x, _: nf.round_to(x, "e2m1"),
    "search": lambda x, _: nf.error_report(x, nf.get_scheme("int4", scale="search")),
    "matmul": lambda x, _: nf.matmul(x[0], nf.quantize(x, "nvfp4").T),
    "lossless": lambda x, _: nf.matmul(np.ones(100), nf.lossless.compress(HALF, "tiered").T),
    "gptq": lambda x, _: nf.dequantize(nf.ptq.gptq(x, np.diag(np.arange(1, 34.0)), "int4")),
    "train": trained,
    "layer": layer,
    "file": stored,
    "generate": generated,
}


@pytest.mark.parametrize("name", WORK)
def test_x64_mode_changes_nothing_but_types(name, tmp_path):
    plain = WORK[name](X, tmp_path)
    with jax.enable_x64():
        wide = WORK[name](X, tmp_path)
    for a, b in zip(*map(jax.tree.leaves, (plain, wide)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("recipe", [nf.CurrentScaling("row"), nf.BlockScaling()], ids=repr)
@pytest.mark.parametrize("shape", [(0, 7), (7, 0)])
def test_an_empty_batch_or_width_trains_to_zeros(recipe, shape):
    def loss(w, state):
        y, state = nf.training.dot_general(np.ones(shape), w, ROWS, state=state)
        return y.sum(), state

    w = np.ones((3, shape[1]))
    value, gradient, _ = nf.training.value_and_grad(loss)(w, recipe.init_dot())
    assert value == 0 and gradient.shape == w.shape and not gradient.any()
