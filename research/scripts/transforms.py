"""What the transforms cost, and what `nf.optim` loses: `python -m research.scripts.transforms`."""

import functools
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import numfmt as nf
from numfmt.bench import training
from numfmt.bench.timing import interleaved
from numfmt.pipeline.options import corpus_of

ROWS_BY_COLUMNS = ((1,), (0,)), ((), ())


def weights(layers: int, width: int) -> list[dict[str, jax.Array]]:
    w = jax.random.normal(jax.random.key(0), (layers, 2, width, 2 * width)) / width**0.5
    return [{"up": up, "down": down.T} for up, down in w]


def model(params: Any, x: jax.Array, matmul: Any = jnp.matmul) -> jax.Array:
    for w in params:
        x += matmul(jax.nn.gelu(matmul(jax.nn.standardize(x), w["up"])), w["down"])
    return jnp.square(x).mean()


def by_hand(params: Any, state: Any, x: jax.Array) -> tuple[jax.Array, Any]:
    names, state = (f"{i}/{name}" for i in range(len(params)) for name in ("up", "down")), {**state}

    def matmul(x: jax.Array, w: jax.Array) -> jax.Array:
        name = next(names)
        y, state[name] = nf.training.dot_general(x, w, ROWS_BY_COLUMNS, state=state[name])
        return y

    return model(params, x, matmul), state


def ratio(ours: Any, theirs: Any) -> str:
    times = interleaved({"ours": ours, "theirs": theirs}, 25)
    return f"{times['ours'].median / times['theirs'].median:.2f}x"


def speed() -> None:
    params, served = weights(4, 1024), nf.transform(model)
    for rows in 1, 64:
        x = jnp.ones((rows, 1024)).cumsum(1)
        small = nf.quantize_tree(params, "nvfp4", like=(model, x))
        prepared = (
            served.prepare(small, x),
            [{k: nf.prepare(q) for k, q in w.items()} for w in small],
        )
        for label, (a, b) in {"stored": (small, small), "prepared": prepared}.items():
            theirs = jax.jit(functools.partial(model, matmul=nf.matmul))
            found = ratio(functools.partial(jax.jit(served), a, x), functools.partial(theirs, b, x))
            print(f"Serving {rows} rows, {label}: {found} the time with nf.matmul", flush=True)
    params, x = weights(4, 256), jnp.ones((256, 256)).cumsum(1)
    low = nf.training.transform(model, nf.DelayedScaling())
    steps = (jax.jit(nf.training.value_and_grad(f)) for f in (low, by_hand))
    found = ratio(*(functools.partial(step, params, low.init(params, x), x) for step in steps))
    print(f"A training step: {found} the hand-threaded time", flush=True)


def tracing() -> None:
    """A new function is traced each time. JAX keeps the traces of what is jitted inside it."""
    for layers in 4, 40:
        params, x = weights(layers, 32), jnp.ones((8, 32))
        state = nf.training.transform(model, nf.DelayedScaling()).init(params, x)
        seconds: dict[str, list[float]] = {}
        for _ in range(9):
            low = nf.training.transform(model, nf.DelayedScaling())
            forms: dict[str, Any] = {
                "loss": (functools.partial(model), params, x),
                "transformed loss": (low, params, state, x),
                "hand-threaded loss": (functools.partial(by_hand), params, state, x),
                "step": (jax.value_and_grad(model), params, x),
                "transformed step": (nf.training.value_and_grad(low), params, state, x),
                "hand-threaded step": (nf.training.value_and_grad(by_hand), params, state, x),
            }
            for name, (function, *arguments) in forms.items():
                start = time.process_time()
                jax.make_jaxpr(function)(*arguments)
                seconds.setdefault(name, []).append(time.process_time() - start)
        medians = (f"{name} {1e3 * statistics.median(each):.0f}" for name, each in seconds.items())
        print(f"Tracing {layers} layers, in ms: {', '.join(medians)}", flush=True)


def optimizers(text: str | None = None) -> None:
    """The model and the data of `nfmt bench train`."""
    setup = training.Setup(500, 128, 2, 16, 64)
    trainer = training.Trainer("bf16", setup, training.corpus(corpus_of(text, None, None)))
    start, rest, _ = trainer.start(0)

    def final_loss(optimizer: Any, dtype: str = "float32", stochastic: bool = False) -> float:
        @jax.jit
        def step(params: Any, state: Any, tokens: Any, index: int) -> tuple:
            wide = jax.tree.map(jnp.float32, params)
            grads = jax.grad(lambda p: trainer.loss(p, rest, tokens)[0])(wide)
            updates, state = optimizer.update(grads, state, wide)
            if stochastic:
                return nf.optim.apply_updates(params, updates, jax.random.key(index)), state
            return optax.apply_updates(params, updates), state

        params, state = jax.tree.map(lambda w: w.astype(dtype), start), optimizer.init(start)
        for index, tokens in enumerate(trainer.batches(trainer.train_data, setup.steps, 0)):
            params, state = jax.block_until_ready(step(params, state, tokens, index))
        held_out = trainer.batches(trainer.held_out, 32, 0)
        return statistics.mean(float(trainer.loss(params, rest, tokens)[0]) for tokens in held_out)

    usual, slow = trainer.optimizer, optax.adamw(5e-5)
    runs: dict[str, Any] = {
        "float32 Adam": (usual,),
        "8-bit Adam": (nf.optim.quantize_state(usual),),
        "small steps, float32": (slow,),
        "small steps, bf16 to nearest": (slow, "bfloat16"),
        "small steps, bf16 stochastically, 8-bit Adam": (
            nf.optim.quantize_state(slow),
            "bfloat16",
            True,
        ),
    }
    for name, options in runs.items():
        print(f"{name}: {final_loss(*options):.4f}", flush=True)


def scatter() -> None:
    """Each weight's step size under a quantized Adam, over that under optax's."""
    sizes = jnp.geomspace(0.1, 1, 2048)

    def step_sizes(optimizer: Any, spike: float) -> jax.Array:
        def step(state: Any, index: jax.Array) -> tuple:
            gradient = sizes * jax.random.normal(jax.random.key(index), sizes.shape)
            gradient = gradient.at[::256].add(jnp.where(index == 50, spike, 0))
            return optimizer.update(gradient, state)[::-1]

        updates: Any = jax.lax.scan(step, optimizer.init(sizes), jnp.arange(4000))[1]
        return jnp.linalg.norm(updates[-100:].reshape(100, -1, 256)[..., 1:], axis=0)

    adam = optax.adam(1.0)
    expected = step_sizes(adam, 0)
    cases = [((), 0.0), ((), 3e24), ((), 1e15), (("int8",), 0.0), (("nvfp4",), 0.0)]
    for scheme, spike in cases:
        ratios = step_sizes(nf.optim.quantize_state(adam, *scheme), spike) / expected
        low, high = jnp.percentile(ratios, jnp.array([5, 95]))
        print(f"{scheme or 'default'}, spike of {spike:g}: {low:.2f} to {high:.2f}", flush=True)


if __name__ == "__main__":
    speed()
    tracing()
    scatter()
    optimizers(*sys.argv[1:])
