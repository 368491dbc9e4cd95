"""Time a conjugate-gradient solve in fp16 against pychop, which must be installed.

    python -m research.scripts.conjugate_gradients [SIZE ...]

Both round the result of every operation, and sum their products in float32.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pychop

import numfmt as nf
from numfmt.bench.timing import interleaved

ITERATIONS = 50
Chop = Callable[[jax.Array], jax.Array]


def step(a: jax.Array, carry: tuple, chop: Chop) -> tuple:
    x, residual, direction, size = carry
    image = chop(a @ direction)
    length = chop(size / chop(direction @ image))
    x = chop(x + chop(length * direction))
    residual = chop(residual - chop(length * image))
    new_size = chop(residual @ residual)
    direction = chop(residual + chop(chop(new_size / size) * direction))
    return x, residual, direction, new_size


def solve(a: jax.Array, b: jax.Array, chop: Chop = lambda x: x, traced: bool = True) -> jax.Array:
    a = chop(a)
    b = chop(b)
    carry = jnp.zeros_like(b), b, b, chop(b @ b)
    if traced:
        return jax.lax.fori_loop(0, ITERATIONS, lambda _, each: step(a, each, chop), carry)[0]
    for _ in range(ITERATIONS):
        carry = step(a, carry, chop)
    return carry[0]


def measure(size: int) -> None:
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((size, size)))[0]
    a = jnp.asarray(basis * np.geomspace(0.01, 3, size) @ basis.T, jnp.float32)
    b = jnp.asarray(rng.standard_normal(size), jnp.float32)
    exact = np.linalg.solve(a, b)
    pychop.backend("jax")
    modes: dict[Any, int] = {"nearest_even": 1, "stochastic": 5}
    for rounding, mode in modes.items():
        key = {"key": jax.random.key(0)} if rounding == "stochastic" else {}
        chop = pychop.Chop(exp_bits=5, sig_bits=10, rmode=mode)
        ours = jax.jit(nf.emulate(solve, "fp16", rounding=rounding))
        forms: dict[str, Any] = {
            "numfmt": functools.partial(ours, a, b, **key),
            "float32, not emulated": functools.partial(jax.jit(solve), a, b),
            "pychop": functools.partial(solve, a, b, chop, traced=False),
        }
        # pychop keeps its key in the object, so in a traced loop every step would reuse its noise.
        if rounding != "stochastic":
            jitted = jax.jit(functools.partial(solve, chop=chop))
            forms["pychop under jit"] = functools.partial(jitted, a, b)
        timings = interleaved(forms, rounds=7)
        for name, timing in timings.items():
            error = np.linalg.norm(forms[name]() - exact) / np.linalg.norm(exact)
            ratio = timing.median / timings["numfmt"].median
            print(
                f"{size} unknowns, {rounding}, {name}: {1e3 * timing.median:.2f} ms, "
                f"{ratio:.1f} times numfmt's; error {error:.1e}"
            )


if __name__ == "__main__":
    for each in sys.argv[1:] or ["100", "1000"]:
        measure(int(each))
