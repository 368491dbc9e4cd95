"""Each kernel's default settings against its reference, on small operands.

A kernel's first use runs this module with the kernel's name, and so does `make gpu`.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.autotune import lossless, training, weight_only
from numfmt.autotune.trials import mismatch
from numfmt.lossless import compress
from numfmt.ops import Choice, backends, matmul, prepare
from numfmt.ops.backends.pallas import untuned_config, why_not_on
from numfmt.ops.experts import by_group
from numfmt.ops.layouts.unpacked import from_bf16
from numfmt.ops.prepared import as_prepared
from numfmt.quant import dequantize, quantize, stack
from pallas_kernels import architectures
from pallas_kernels.fp8.config import Config

Results = Iterator[tuple[Any, Any]]  # the kernel's, and the reference's
_INPUTS, _OUTPUTS = 1480, 200  # more steps than a pipeline has stages, and no whole tiles
_AMPERE = 80


def checks(architecture: int) -> dict[str, Callable[[str], Results]]:
    """By name, smallest first. Hopper can also prove the mma body."""
    quantized, kinds = weight_only.ON_GPU.kinds, (*weight_only.ON_GPU.kinds, "bf16")
    kinds += lossless.ON_GPU.kinds
    mma = architecture != architectures.HOPPER
    found = {kind: functools.partial(_weight_only, kind, mma) for kind in kinds}
    found |= {kind: functools.partial(_training, kind, Config()) for kind in training.RECIPES}
    if not mma:
        portable = (kind for kind in kinds if not why_not_on(_AMPERE, kind))
        found |= {f"{k}_mma": functools.partial(_weight_only, k, True) for k in portable}
    found |= {f"{kind}_experts": functools.partial(_experts, kind) for kind in quantized}
    return {name: each for name, each in found.items() if not why_not_on(architecture, name)}


def check(name: str, interpret: bool = False) -> None:
    run = checks(architectures.target(interpret))[name]
    for actual, expected in run("interpret" if interpret else "pallas"):
        if not (error := mismatch(actual, expected)) <= training.TOLERANCE:
            raise ValueError(f"wrong result: off by {error:.2g}")


def _weight_only(kind: Any, mma: bool, implementation: str) -> Results:
    dense = _normal(_OUTPUTS, _INPUTS)
    if kind == "bf16":
        w: Any = from_bf16(jnp.asarray(dense.view(np.uint16)))
    elif kind in lossless.ON_GPU.kinds:
        w = compress(dense, kind).T
    else:
        q = quantize(dense, kind, implementation="xla")
        w, dense = as_prepared(q.T)._layout, np.asarray(dequantize(q))

    @functools.partial(jax.jit, static_argnums=2)
    def product(x: jax.Array, w: Any, choice: Choice) -> jax.Array:
        tiles = backends.laid_out(w, choice, _OUTPUTS)
        return backends.named(implementation).multiply(x, tiles, choice._config)

    for rows in 3, 150:
        x, config = _normal(rows, _INPUTS), untuned_config(rows, _INPUTS, _OUTPUTS, mma)
        yield product(x, w, Choice(implementation, "", config)), _exact(x, dense)


def _experts(kind: str, implementation: str) -> Results:
    parts = [
        quantize(_normal(_OUTPUTS, _INPUTS, seed=i), kind, implementation="xla") for i in range(3)
    ]
    x, sizes = _normal(20, _INPUTS), np.array([18, 0, 2])
    w = prepare(stack([q.T for q in parts]), implementation)
    run = functools.partial(by_group, lambda w, x: matmul(x, w, implementation))
    groups = zip(np.split(x, sizes.cumsum()[:-1]), parts, strict=True)
    yield jax.jit(run)(w, x, sizes), np.vstack([_exact(rows, dequantize(q)) for rows, q in groups])


def _training(kind: str, config: Config, implementation: str) -> Results:
    given, w = (_normal(200, 648), _normal(200, 264, seed=1)), _normal(648, 264, seed=2)
    actual, expected = (
        jax.jit(functools.partial(training.step, kind, choice))(given, w)
        for choice in (Choice(implementation, "", config), training.XLA)
    )
    yield actual, expected


def _normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(jnp.bfloat16)


def _exact(x: Any, w: Any) -> np.ndarray:
    return np.asarray(x).astype(float) @ np.asarray(w).astype(float).T


if __name__ == "__main__":
    try:
        check(sys.argv[1])
    except Exception as error:  # the parent shows this one line
        print(f"{type(error).__name__}: {error}"[:500])
        sys.exit(1)
