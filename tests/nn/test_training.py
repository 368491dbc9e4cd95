import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import numfmt as nf
from tests.support import normal, relative_error

RECIPE = nf.DelayedScaling(history=4)
X = normal(2, 4, 16)


class Model(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.tied = nnx.Linear(16, 16, precision="highest", rngs=rngs)
        self.head = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.tied(self.tied(self.norm(self.attention(x)))))


def loss(model, x):
    return jnp.square(model(x) - x[..., :1]).mean()


@nnx.jit
def train(model, optimizer, x):
    value, grads = nf.nn.value_and_grad(loss)(model, x)
    optimizer.update(model, grads)
    return value


def start(recipe, seed=0):
    model = nf.nn.convert_for_training(Model(seed), recipe, where=lambda path: path != "head")
    transform = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.02, weight_decay=0.5))
    return model, nnx.Optimizer(model, transform, wrt=nnx.Param)


def test_a_converted_model_trains_and_the_optimizer_never_sees_the_state():
    model, optimizer = start(RECIPE)
    losses = [train(model, optimizer, X) for _ in range(30)]
    assert losses[-1] < losses[0] / 10 and model.norm.mean[...].any()
    states = nf.nn.scaling_states(model)
    assert set(states) == {"tied", *(f"attention/{n}" for n in ("query", "key", "value", "out"))}
    assert (states["attention/key"].lhs.history == abs(X).max()).all()
    assert states["tied"].grad.history.all()
    assert jax.tree.structure(nnx.state(model, nnx.Param)) == jax.tree.structure(
        nnx.state(Model(), nnx.Param)
    )
    assert nf.nn.quantize_model(model, "int8").tied.kernel.get_value().scheme.name == "int8"


def test_converting_leaves_the_original_alone():
    original = Model()
    converted = nf.nn.convert_for_training(original, nf.CurrentScaling())
    assert 0 < relative_error(converted(X), original(X)) < 0.2
    assert not nf.nn.scaling_states(original) and original.tied.precision == "highest"


def test_eval_freezes_the_state_and_microbatches_share_a_step():
    layer = nf.nn.LowPrecisionLinear(16, 3, RECIPE, rngs=nnx.Rngs(0))
    layer.eval()
    layer(100 * X)
    layer.train()
    for size in 8, 2:
        nf.nn.value_and_grad(lambda m, x: m(x).sum(), advance=False)(
            layer, jnp.full(16, size * 1.0)
        )
    nf.nn.advance(layer)
    assert nf.nn.scaling_states(layer)[""].lhs.history.tolist() == [8, 0, 0, 0]
    with pytest.raises(ValueError, match="value_and_grad"):
        nnx.grad(lambda m: m(X).sum())(layer)


@pytest.mark.compiler
def test_layers_stacked_for_a_scan():
    stack = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    stack = nf.nn.convert_for_training(stack, RECIPE)
    forward = nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)
    nf.nn.value_and_grad(lambda stack: forward(jnp.asarray(X), stack).sum())(stack)
    amaxes = nf.nn.scaling_states(stack)[""].rhs.history[:, 0]
    np.testing.assert_array_equal(amaxes, abs(stack.kernel[...]).max((1, 2)))


@pytest.mark.parametrize("recipe", [RECIPE, nf.NVFP4Scaling()], ids=["delayed", "nvfp4"])
def test_a_resumed_run_equals_an_unbroken_one(recipe, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")

    def begin(seed):
        model = nnx.Sequential(nf.nn.LowPrecisionLinear(16, 16, recipe, rngs=nnx.Rngs(seed)))
        return model, nnx.Optimizer(model, transform, wrt=nnx.Param)

    transform = optax.adam(0.01)
    unbroken, resumed = begin(0), begin(1)
    for index in range(3):
        train(*unbroken, X * (3 - index))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.state(unbroken))
        checkpointer.wait_until_finished()
        nnx.update(resumed, checkpointer.restore(tmp_path / "step", nnx.state(resumed)))
    for _ in range(3):
        assert train(*unbroken, X) == train(*resumed, X)
    nf.testing.assert_bit_identical(nnx.state(unbroken), nnx.state(resumed))


@pytest.mark.compiler
def test_linen():
    dense = linen.Dense(3, dot_general_cls=functools.partial(nf.nn.LinenDot, RECIPE))
    variables = dense.init(jax.random.key(0), 100 * X)

    def linen_loss(params, scaling, mutable=("scaling",)):
        y, changed = dense.apply({"params": params, "scaling": scaling}, X, mutable=mutable)
        return 7 * y.sum(), changed.get("scaling", scaling)

    step = nf.training.value_and_grad(linen_loss)
    _, grads, scaling = jax.jit(step)(variables["params"], variables["scaling"])
    state = scaling["LinenDot_0"]["state"]
    assert state.lhs.history[0] == abs(X).max() and state.grad.history[0] == 7
    assert relative_error(grads["kernel"][:, 0], 7 * X.sum((0, 1))) < 0.05
    assert dense.apply(variables, X).shape == (2, 4, 3)
    with pytest.raises(ValueError, match="without being threaded"):
        step(variables["params"], scaling, mutable=())
    other = {"LinenDot_0": {"state": nf.MXFP8Scaling().init_dot()}}
    with pytest.raises(ValueError, match=r"made for MXFP8Scaling.*here is DelayedScaling"):
        step(variables["params"], other)
