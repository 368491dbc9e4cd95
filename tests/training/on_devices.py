"""Sharded training steps against the single-device run. `test_sharding.py` runs this.

Arguments: none for four devices in one process, or a port and this process's index out of two.
"""

import functools
import re
import sys

import jax
import numpy as np
import optax
from jax import P, lax
from jax.sharding import AxisType

import numfmt as nf
from numfmt.training import dot_general, value_and_grad
from tests.support import normal, relative_error

MATMUL = ((1,), (0,)), ((), ())
X, WS = normal(256, 64) ** 3, (normal(64, 512, seed=1), normal(512, 64, seed=2))
# The specs of the batch and of the two weights.
LAYOUTS = {
    "data": (P(("a", "b")), (P(), P())),
    "fully sharded": (P(("a", "b")), (P(("a", "b")), P(("a", "b")))),
    "tensor": (P("a"), (P(None, "b"), P("b"))),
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
        ws = [lax.all_gather(w, ("a", "b"), tiled=True) for w in ws]
    y, states = forward(ws, states, x)
    return lax.psum(y, "b") if layout == "tensor" else y, states


def two_steps(step, ws, states, x):
    value, grads, states = step(ws, jax.block_until_ready(step(ws, states, x))[2], x)
    tensors = [tensor for state in states for tensor in (state.lhs, state.rhs, state.grad)]
    return value, grads, [(t.history, t.scale, t.saturation, t.underflow) for t in tensors]


def check(recipe, layout, style):
    states = recipe.init_dot(), recipe.init_dot()
    expected = reference(recipe)
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    x_spec, w_specs = LAYOUTS[layout]
    specs = w_specs, P(), x_spec
    sharded = functools.partial(forward, out_sharding=x_spec if style == "explicit" else None)
    if style == "shard_map":
        local = functools.partial(by_hand, layout)
        sharded = jax.shard_map(local, in_specs=specs, out_specs=(x_spec, P()))
    step = jax.jit(value_and_grad(functools.partial(loss, forward=sharded)))

    def place(spec, tree):
        where = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, where, lambda i: a[i]), tree
        )

    arguments = jax.tree.map(place, specs, jax.device_get((WS, states, X)))
    with jax.set_mesh(mesh):
        results = two_steps(step, *arguments)
        text = step.lower(*arguments).compile().as_text()
        assert " conditional(" not in text, "a collective in a branch can deadlock on a CPU"
        if layout == "tensor":
            assert not re.search(r"all-gather(-start)?\(", text), "an operand was gathered"
    for actual, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        for shard in actual.addressable_shards:
            if wanted.any():
                assert relative_error(shard.data, wanted[shard.index]) < 1e-3
    assert results[2][0][0].addressable_data(0)[0] == abs(X).max()
    print("agrees:", type(recipe).__name__, layout, style, flush=True)


@functools.cache
def reference(recipe):
    states = recipe.init_dot(), recipe.init_dot()
    return jax.tree.map(np.asarray, two_steps(jax.jit(value_and_grad(loss)), WS, states, X))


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


def main(port=None, index=None):
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    delayed = nf.DelayedScaling(history=2)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
        cases = [(delayed, "tensor", "auto"), (delayed, "fully sharded", "shard_map")]
    else:
        cases = [(delayed, lay, s) for lay in LAYOUTS for s in ("auto", "explicit", "shard_map")]
        cases += [
            (nf.CurrentScaling(), "tensor", "shard_map"),
            (nf.MXFP8Scaling(), "tensor", "auto"),
        ]
        check_random_bits()
        check_experts()
        check_optimizer()
    for case in cases:
        check(*case)


if __name__ == "__main__":
    main(*sys.argv[1:])
