"""The patterns of Flax's guides, on a converted model."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import numfmt as nf
from numfmt.testing import assert_bit_identical
from tests.support import normal, relative_error

RECIPE = nf.DelayedScaling(history=4)
RECIPES = [
    RECIPE,
    nf.CurrentScaling(),
    nf.CurrentScaling("row"),
    nf.BlockScaling(),
    nf.MXFP8Scaling(),
    nf.NVFP4Scaling(),
]
X = jnp.asarray(normal(4, 16))
RELEASED = Path(__file__).with_name("released")


def dense(seed=0):
    return nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(seed)))


def converted(seed=0, recipe=RECIPE):
    return nf.nn.convert_for_training(dense(seed), recipe)


def loss(model, x=X):
    return jnp.square(model(x)).mean()


def trained(recipe=RECIPE):
    model = converted(recipe=recipe)
    nf.nn.value_and_grad(loss)(model)
    return model


def history(model):
    return nf.nn.scaling_states(model)["layers/0"].lhs.history.tolist()


def kernel(tree):
    return tree["layers"][0]["kernel"][...]


def test_training_after_eval_has_gradients():
    def small(model):
        return 1e-4 * loss(model)

    model, expected = converted(), kernel(nnx.grad(small)(dense()))
    model.eval()
    assert relative_error(kernel(nnx.grad(small)(model)), expected) < 0.1
    for _ in range(3):
        grads = nf.nn.value_and_grad(small)(model)[1]
    assert relative_error(kernel(grads), expected) < 0.1
    model(1000 * X)
    nf.nn.advance(model)
    assert history(model) == [abs(X).max()] * 3 + [0]


@pytest.mark.parametrize("flags", ["deterministic", "deterministic use_running_average"])
def test_an_evaluation_through_a_view_leaves_no_trace(flags):
    model, flags = converted(), dict.fromkeys(flags.split(), True)
    nnx.view(model, **flags)(1000 * X)
    nnx.with_attributes(model, **flags)(1000 * X)
    nf.nn.value_and_grad(lambda m: loss(m) + 0 * nnx.view(m, **flags)(1000 * X).sum())(model)
    assert history(model) == [abs(X).max(), 0, 0, 0]
    assert "deterministic" in nnx.view_info(model)


def test_a_copy_trains_apart_even_when_donated():
    def step(model):
        nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param).update(
            model, nf.nn.value_and_grad(loss)(model)[1]
        )

    original = dense()
    nnx.jit(step, donate_argnums=0)(nf.nn.convert_for_training(original, RECIPE))
    nf.nn.quantize_model(original, "int8").layers[0].bias[...] += 1
    nf.nn.gptq_model(original, "int8", [X]).layers[0].bias[...] += 1
    assert_bit_identical(nnx.state(original), nnx.state(dense()))
    step(nf.nn.convert_for_training(original, RECIPE, copy=False))
    assert original.layers[0].bias[...].any()


def test_the_state_of_another_recipe_is_refused_until_it_is_carried_over():
    old, recipe = trained(nf.CurrentScaling()), nf.DelayedScaling(2)
    model = converted(recipe=recipe)
    states = [nnx.state(each, nf.nn.Scaling) for each in (old, model)]
    nnx.update(model, nf.training.carry_over(*states))
    nf.nn.value_and_grad(loss)(model, 2 * X)
    assert history(model) == [2 * abs(X).max(), abs(X).max()]
    nnx.update(model, nnx.state(old))
    with pytest.raises(ValueError, match=r"made for CurrentScaling.*here is DelayedScaling"):
        model(X)


def test_scanned_attention_has_a_state_for_each_layer():
    stack = nnx.vmap(lambda key: nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    stack = nf.nn.convert_for_training(stack, RECIPE)
    forward = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
    nf.nn.value_and_grad(lambda stack: forward(X, stack).sum())(stack)
    for name, state in nf.nn.scaling_states(stack).items():
        expected = abs(getattr(stack, name).kernel[...]).max((1, 2, 3))
        np.testing.assert_array_equal(state.rhs.history[:, 0], expected)
    keys = nf.nn.scaling_states(nf.nn.convert_for_training(stack, nf.NVFP4Scaling()))["key"]._key
    assert len(np.unique(keys, axis=0)) == 3


def test_stateful_arguments_change_as_under_flax():
    def with_dropout(model, rngs, *, count):
        count[...] += 1
        model.sow(nnx.Intermediate, "seen", y := model(X))
        return nnx.Dropout(0.5)(y, rngs=rngs).sum(), y.shape[0] * count[...]

    found = []
    for model, transform in (dense(), nnx.value_and_grad), (converted(), nf.nn.value_and_grad):
        rngs, count = nnx.Rngs(1), nnx.Variable(jnp.int32(0))
        run = transform(lambda m, r, c: with_dropout(m, r, count=c), has_aux=True)
        (_, aux), grads = nnx.jit(run)(model, rngs, count)
        assert (aux, count[...], rngs.default.count[...], len(model.seen)) == (4, 1, 1, 1)
        found.append(kernel(grads))
    assert relative_error(*found) < 0.1


@pytest.mark.parametrize(
    "argnums", [1, (0, 1, 2), nnx.DiffState(0, nnx.PathContains("bias")), (nnx.DiffState(1, ...),)]
)
def test_argnums(argnums):
    def chained(a, b, x):
        return b(a(x)).sum()

    a, b = converted(0), converted(1)
    grads = nf.nn.value_and_grad(argnums=argnums)(chained)(a, b, X)[1]
    expected = nnx.grad(chained, argnums=argnums)(dense(0), dense(1), X)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, grads, expected))) < 0.15
    assert history(a)[0] == abs(X).max() and history(b)[0] > 0


def test_a_teacher_that_is_evaluating_stays_frozen():
    student, teacher = converted(0), converted(1)
    teacher.eval()
    nf.nn.value_and_grad(lambda m, teacher: (m(X) * teacher(X)).sum())(student, teacher=teacher)
    assert any(history(student)) and not any(history(teacher))


def test_other_forms_of_argument():
    model, expected = converted(), nf.nn.value_and_grad(loss)(converted())[1]
    grads = nf.nn.value_and_grad(lambda pair: loss(pair[0]))((model, dense()))[1]
    assert_bit_identical(grads[0], expected)
    graph, params, rest = nnx.split(converted(), nnx.Param, ...)
    functional = nf.nn.value_and_grad(lambda *states: loss(nnx.merge(graph, *states)))
    assert_bit_identical(functional(params, rest)[1], expected)
    assert history(nnx.merge(graph, params, rest)) == history(model)
    assert_bit_identical(nf.nn.value_and_grad(loss)(dense()), nnx.value_and_grad(loss)(dense()))


def test_control_flow_and_batching():
    model, batches = converted(), jnp.stack([X, 2 * X])

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    def steps(model, x):
        return model, nf.nn.value_and_grad(loss)(model, x)[0]

    steps(model, batches)
    nf.nn.value_and_grad(lambda m: nnx.vmap(loss, in_axes=(None, 0))(m, 2 * batches).sum())(model)
    nf.nn.value_and_grad(lambda m: nnx.cond(True, loss, loss, m, 8 * X))(model)
    assert history(model) == [abs(X).max() * n for n in (8, 4, 2, 1)]


def test_surgery():
    model = trained()
    for duplicate in copy.deepcopy(model), nnx.clone(model), pickle.loads(pickle.dumps(model)):
        assert_bit_identical(nnx.state(duplicate), nnx.state(model))
    model.layers.append(model.layers[0])
    nf.nn.value_and_grad(loss)(model)
    assert all(history(model)[:2])
    abstract = nnx.eval_shape(converted)
    nnx.update(abstract, nnx.state(trained()))
    assert_bit_identical(abstract(X), trained()(X))
    with pytest.raises(TypeError, match="cast only parameters"):
        jax.tree.map(lambda leaf: leaf.astype("bfloat16"), model)(X)


def test_every_leaf_gets_a_sharding():
    state = nnx.state(nnx.eval_shape(converted))
    shardings = nnx.get_named_sharding(state, jax.make_mesh((1,), ("data",)))
    assert jax.tree.structure(shardings) == jax.tree.structure(state)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: repr(recipe)[:22])
@pytest.mark.sampled(3)
def test_strict_promotion_changes_no_loss(recipe):
    step = nnx.jit(lambda model: nf.nn.value_and_grad(loss)(model))
    expected = step(converted(recipe=recipe))
    with jax.numpy_dtype_promotion("strict"):
        assert_bit_identical(step(converted(recipe=recipe)), expected)


def test_a_quantized_model_runs_under_strict_promotion():
    layer = nf.nn.QuantizedLinear(nf.quantize(X, "int8").T)
    with jax.numpy_dtype_promotion("strict"):
        assert relative_error(layer(X), X @ X.T) < 0.01


@pytest.mark.parametrize("recipe", [RECIPE, nf.NVFP4Scaling()], ids=["delayed", "nvfp4"])
def test_pure_dicts_come_back_exactly(recipe, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    expected = nnx.state(trained(recipe))
    pure = nnx.to_pure_dict(expected)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", pure)
        checkpointer.wait_until_finished()
        forms = [checkpointer.restore(tmp_path / "step", target) for target in (None, pure)]
    data = serialization.to_bytes(pure)
    forms += serialization.msgpack_restore(data), serialization.from_bytes(pure, data)
    for restored in forms:
        graph, state = nnx.split(nnx.eval_shape(lambda: converted(1, recipe)))
        nnx.replace_by_pure_dict(state, restored)
        assert_bit_identical(state, expected)
        nnx.update(model := converted(1, recipe), nnx.restore_int_paths(restored))
        for each in model, nnx.merge(graph, nnx.restore_int_paths(restored)):
            assert_bit_identical(nnx.state(each), expected)


def test_orbax_checkpoints_of_the_released_version_open():
    ocp = pytest.importorskip("orbax.checkpoint")
    whole, pure = converted(1), converted(1)
    with ocp.StandardCheckpointer() as checkpointer:
        nnx.update(whole, checkpointer.restore(RELEASED / "state", nnx.state(whole)))
        nnx.update(pure, nnx.restore_int_paths(checkpointer.restore(RELEASED / "pure")))
    assert history(whole) == [abs(X).max(), 0, 0, 0]
    assert_bit_identical(nnx.state(pure), nnx.state(whole))


def test_flax_serialization_of_tensors_and_states():
    def values(w):
        q, state = RECIPE.cast(w, RECIPE.init())
        weights = [nf.quantize(w, name) for name in ("nvfp4", "int4", "mxfp8")]
        exact = nf.lossless.compress(jnp.tile(w, (16, 16)).astype("bfloat16"), "fixed")
        return [q, state, RECIPE.init_dot(), exact, nf.prepare(weights[0].T), *weights]

    data = serialization.to_bytes(values(X))
    assert_bit_identical(serialization.from_bytes(values(X[::-1] + 1), data), values(X))
    with pytest.raises(ValueError, match=r"_scale is stored as float8_e4m3fn\[4, 1\], but"):
        stored = serialization.to_bytes(nf.quantize(X, "nvfp4"))
        serialization.from_bytes(nf.quantize(X, "mxfp4"), stored)


def test_flax_may_be_imported_last():
    code = "import numfmt as nf; s = nf.DelayedScaling().init(); import flax.serialization as f"
    subprocess.run([sys.executable, "-c", code + "; f.to_bytes(s)"], check=True)


def test_numpy_sees_decoded_values():
    q, c = nf.quantize(X, "nvfp4"), nf.lossless.compress(X.astype("bfloat16"))
    assert_bit_identical(np.asarray(q), np.asarray(nf.dequantize(q)))
    assert_bit_identical(np.asarray(c), np.asarray(X.astype("bfloat16")))
    assert np.array(q.T, np.float64).shape == (16, 4)
    with pytest.raises(TypeError, match="only for matmul"):
        np.asarray(nf.prepare(q.T))
