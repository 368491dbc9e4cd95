"""Sharded training steps against the single-device run. `test_sharding.py` runs this.

The arguments are `some` or `all`, and for two processes also a port and this one's index.
"""

import functools
import itertools
import re
import sys

import jax
import numpy as np
import optax
from flax import nnx
from jax import P, lax
from jax.sharding import AxisType

import numfmt as nf
from numfmt.llm.layers.kernels import RMSNorm
from numfmt.native import library
from numfmt.training import dot_general, value_and_grad
from tests.collectives import moved, moved_bits
from tests.support import normal, relative_error

MATMUL = ((1,), (0,)), ((), ())
# Each share holds whole blocks of 128.
X = normal(512, 512) ** 3
WS = normal(512, 512, seed=1) / 23, normal(512, 512, seed=2) / 23
BOTH = "a", "b"
# The specs of the batch and of the two weights.
LAYOUTS = {
    "data": (P(BOTH), (P(), P())),
    "fully sharded": (P(BOTH), (P(BOTH), P(None, BOTH))),
    "tensor": (P("a"), (P(None, "b"), P("b"))),
    "fully sharded and tensor": (P("a"), (P("a", "b"), P("b", "a"))),
}
# The bits that a gathered copy of a weight may take for each value, with its scales.
RECIPES = {
    nf.DelayedScaling(history=2): 8,
    nf.CurrentScaling(): 8,
    nf.BlockScaling(): 8.01,
    nf.MXFP8Scaling(): 8.25,
    nf.INT8Scaling(): 8.25,
    nf.NVFP4Scaling(): 4.04,
    nf.MXFP4Scaling(): 4.25,
}


def forward(ws, states, x, out_sharding=None):
    hidden, first = dot_general(x, ws[0], MATMUL, state=states[0])
    y, second = dot_general(hidden, ws[1], MATMUL, state=states[1], out_sharding=out_sharding)
    return y, (first, second)


def loss(ws, states, x, forward=forward):
    y, states = forward(ws, states, x)
    return (y * x).sum(), states


def by_hand(layout, ws, states, x):
    if layout == "fully sharded":
        ws = [lax.all_gather(w, BOTH, axis=axis, tiled=True) for axis, w in enumerate(ws)]
    y, states = forward(ws, states, x)
    return lax.psum(y, "b") if layout == "tensor" else y, states


def plain_loss(ws, x):
    return (x @ ws[0] @ ws[1] * x).sum()


def scanned_loss(stack, x):
    return (lax.scan(lambda hidden, w: (hidden @ w, None), x, stack)[0] * x).sum()


def training_step(recipe, model, forward=forward):
    """Return a step, its weights and its first state."""
    if model == "dot_general":
        states = recipe.init_dot(), recipe.init_dot()
        return value_and_grad(functools.partial(loss, forward=forward)), WS, states
    function, ws = (scanned_loss, np.stack(WS)) if model == "scan" else (plain_loss, WS)
    low = nf.training.transform(function, recipe)
    return value_and_grad(low), ws, low.init(ws, X)


def two_steps(step, ws, states, x):
    value, grads, states = step(ws, jax.block_until_ready(step(ws, states, x))[2], x)
    dots = jax.tree.leaves(states, is_leaf=lambda node: isinstance(node, nf.training.DotState))
    tensors = [tensor for state in dots for tensor in (state.lhs, state.rhs, state.grad)]
    return value, grads, [(t.history, t.saturation, t.underflow) for t in tensors]


@functools.cache
def reference(recipe, model):
    step, ws, states = training_step(recipe, model)
    return jax.tree.map(np.asarray, two_steps(jax.jit(step), ws, states, X))


def check(recipe, layout, style, model="dot_general"):
    """Take two steps under a mesh, in a `shard_map`, or with nothing but `in_shardings`."""
    expected = reference(recipe, model)
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), BOTH, (kind, kind))
    x_spec, w_specs = LAYOUTS[layout]
    specs = P(None, *w_specs[0]) if model == "scan" else w_specs, P(), x_spec
    sharded = functools.partial(forward, out_sharding=x_spec if style == "explicit" else None)
    if style == "shard_map":
        local = functools.partial(by_hand, layout)
        sharded = jax.shard_map(local, in_specs=specs, out_specs=(x_spec, P()))
    step, ws, states = training_step(recipe, model, sharded)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)

    def place(where, tree):
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, where, lambda i: a[i]), tree
        )

    arguments = jax.tree.map(place, shardings, jax.device_get((ws, states, X)))
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
    results = shardings[1], shardings[0], shardings[1]
    jitted = jax.jit(step, in_shardings=shardings, out_shardings=results)
    with jax.set_mesh(None if style == "in_shardings" else mesh):
        compiled = jitted.lower(*(shapes if style == "in_shardings" else arguments)).compile()
        results = two_steps(compiled, *arguments)
    text = compiled.as_text()
    assert " conditional(" not in text, "a collective in a branch can deadlock on a CPU"
    if library.why_not() is None:
        assert "numfmt_cast_codes" in text and "numfmt_scaled_matmul" in text
    bits = 0
    if style != "shard_map":
        bits = gathered_bits(text, layout, model)
        assert bits <= RECIPES[recipe] * ("fully sharded" in layout), (bits, moved(text))
    # Where a sum is split, its rounding differs, and a later cast may then round the other way.
    tolerance = 1e-5 if "tensor" not in layout else 2e-3 if RECIPES[recipe] >= 8 else 2e-2
    worst = 0
    for actual, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        for shard in actual.addressable_shards:
            if wanted.any():
                worst = max(worst, relative_error(shard.data, wanted[shard.index]))
    assert worst < tolerance, worst
    assert np.ravel(results[2][0][0].addressable_data(0))[0] == abs(X).max()
    name = type(recipe).__name__
    print("agrees:", name, layout, style, model, f"{bits:.3f} bits {worst:.0e}", flush=True)


def gathered_bits(text, layout, model):
    """Divide all that moves, but for sums, by the values in the weights' copies that are needed."""
    # The first layer's input needs no gradient. A scan has both products once in its text.
    copies = 2 if model == "scan" else 3
    return moved_bits(text) / (copies * WS[0].size / (2 if "tensor" in layout else 1))


def check_random_bits():
    """With one batch on all four shards, each still rounds its gradient with bits of its own."""
    mesh = jax.make_mesh((4,), "a", (AxisType.Auto,))
    x, w = normal(16, 16), normal(16, 16, seed=1)

    @jax.shard_map(mesh=mesh, in_specs=(P("a"), P()), out_specs=(P("a"), P()))
    def local(x, state):
        return dot_general(x, w, MATMUL, state=state)

    step = jax.jit(
        value_and_grad(lambda x, state: loss(None, state, x, lambda _, s, x: local(x, s)))
    )
    grads = step(np.tile(x, (4, 1)), nf.NVFP4Scaling().init_dot())[1]
    assert len(np.unique(np.reshape(grads, (4, -1)), axis=0)) == 4


def check_experts():
    """Each device holds two experts, and those of the second are far smaller than the others."""
    mesh = jax.make_mesh((4,), "a", (AxisType.Auto,))
    x, w = normal(8, 16, 16), normal(8, 16, 16, seed=1)
    w[2:4] *= 1e-7

    @jax.shard_map(mesh=mesh, in_specs=(P("a"), P("a"), P()), out_specs=(P("a"), P()))
    def local(x, w, state):
        return dot_general(x, w, (((2,), (1,)), ((0,), (0,))), state=state)

    y, state = jax.jit(local)(x, w, nf.CurrentScaling().init_dot())
    assert max(map(relative_error, np.asarray(y), x @ w)) < 0.06
    assert state.rhs.latest_amax == abs(w).max()


def check_counts_in_a_scan():
    """A sum over shards in a branch could deadlock, and no mesh shows here that there are any."""
    rows = jax.NamedSharding(jax.make_mesh((4,), "a", (AxisType.Auto,)), P("a"))
    stack, x = normal(2, 32, 32), normal(128, 32)

    def layers(stack, x):
        return lax.scan(lambda x, w: (x @ w, None), x, stack)[0].sum()

    low = nf.training.transform(layers, nf.Recipe(activations="bf16"))
    step = jax.jit(value_and_grad(low), in_shardings=(None, None, rows))
    assert " conditional(" not in step.lower(stack, low.init(stack, x), x).compile().as_text()


def check_a_backward_pass_in_full_precision():
    """It gathers the forward pass's codes, and decodes them afterwards."""
    rows = jax.NamedSharding(jax.make_mesh((4,), "a", (AxisType.Auto,)), P("a"))
    state, x, w = nf.CurrentScaling(backward=None).init_dot(), normal(128, 32), normal(32, 16)

    def gradient(x, w):
        return jax.grad(lambda x: (dot_general(x, w, MATMUL, state=state)[0] ** 2).sum())(x)

    compiled = jax.jit(gradient, in_shardings=rows, out_shardings=rows).lower(x, w).compile()
    assert {*re.findall(r"= (\w+)\S+ all-gather\(", compiled.as_text())} == {"u8"}
    assert relative_error(compiled(x, w), 2 * x @ w @ w.T) < 0.1


def check_a_decoders_norm():
    """Its kernel must not gather the rows."""
    rows = jax.NamedSharding(jax.make_mesh((4,), "a", (AxisType.Auto,)), P("a"))
    norm = jax.jit(RMSNorm(32, dtype=np.float32, rngs=nnx.Rngs(0)).__call__, in_shardings=rows)
    assert "all-gather" not in norm.lower(normal(8, 32)).compile().as_text()


def check_optimizer():
    """A sharded optimizer state takes the steps of a whole one."""
    optimizer, gradient = nf.optim.quantize_state(optax.adam(1.0)), normal(1024, 4)

    @jax.jit
    def second_update(gradient):
        state = optimizer.update(gradient, optimizer.init(gradient))[1]
        return optimizer.update(1 - gradient, state)[0]

    expected = np.asarray(second_update(gradient))
    with jax.set_mesh(jax.make_mesh((4,), "a", (AxisType.Explicit,))):
        assert relative_error(second_update(jax.device_put(gradient, P("a"))), expected) < 1e-3


def main(cases, port=None, index=None):
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    delayed, current, *_, nvfp4, _ = RECIPES
    if cases == "all" and port:
        for recipe in RECIPES:
            check(recipe, "fully sharded and tensor", "auto")
            check(recipe, "fully sharded", "in_shardings", "scan")
    elif cases == "all":
        styles = itertools.cycle(["auto", "in_shardings", "explicit"])
        for recipe in RECIPES:
            for layout in LAYOUTS:
                check(recipe, layout, next(styles))
            for model in "transform", "scan":
                check(recipe, "fully sharded", "in_shardings", model)
        for layout in "data", "fully sharded", "tensor":
            check(delayed, layout, "shard_map")
    elif port:
        check(delayed, "fully sharded and tensor", "auto")
        check(delayed, "fully sharded", "shard_map")
    else:
        check(delayed, "tensor", "explicit")
        check(current, "tensor", "shard_map")
        check(nvfp4, "fully sharded", "in_shardings", "scan")
        check_random_bits()
        check_experts()
        check_a_backward_pass_in_full_precision()
        check_a_decoders_norm()
        check_counts_in_a_scan()
        check_optimizer()


if __name__ == "__main__":
    main(*sys.argv[1:])
