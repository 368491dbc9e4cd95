"""The weight-only kernel on a GPU: tuning it against XLA, and timing it against cuBLAS."""

import functools
import itertools
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.bench.contests import Contest, Plan, Shape, dense_product, turned_product
from numfmt.bench.trials import Trial, save_problem
from numfmt.ops import matmul, prepare, tiles
from numfmt.ops.choice import HOPPER_SMS, Implementation, untuned_config
from numfmt.quant import dequantize, quantize
from pallas_kernels.weight_only.config import TILE_INPUTS, TILE_OUTPUTS, Config

_TOLERANCE = 2.0**-7  # rounding the result to bf16 costs up to 2^-9
_DENSE_TOLERANCE = 2.0**-5  # there the weights are rounded too


# The layers of 70B and 8B Llamas, and of SmolLM2-135M.
ON_GPU = Plan(
    ((8192, 28672), (4096, 14336), (14336, 4096), (4096, 4096), (4096, 1024), (576, 1536)),
    rows=(1, 16, 64),
    calls=32,
)
REHEARSAL = Plan(((256, 64),), rows=(1,), calls=1, interpret=True)


def candidates(shape: Shape) -> list[Config]:
    """Settings that give each SM between about one and eight warpgroups."""
    steps, groups = -(-shape[0] // TILE_INPUTS), -(-shape[1] // TILE_OUTPUTS)
    fitting = [
        Config(warpgroups, split=split)
        for warpgroups, split in itertools.product((1, 2, 4), (1, 2, 4, 8))
        if groups % warpgroups == 0
        and 2 * split <= steps
        and 0.8 * HOPPER_SMS * warpgroups <= groups * split <= 8 * HOPPER_SMS
    ]
    return list(dict.fromkeys([*fitting, untuned_config(*shape), Config()]))


def for_admission(plan: Plan, folder: Path) -> list[Contest]:
    contests = []
    for shape in plan.shapes:
        xs, q, expected = _problem(shape, plan.rows)
        plain = save_problem(folder / f"xla{shape}", xs, prepare(q, "xla"), expected)
        layout = prepare(q, "interpret")._layout
        tiled = save_problem(folder / f"kernel{shape}", xs, layout, expected)
        xla = functools.partial(matmul, implementation="xla")
        trials: dict[Any, Trial] = {None: Trial(xla, plain, _TOLERANCE, min(plan.calls, 8))}
        for config in candidates(shape):
            kernel = functools.partial(
                tiles.kernel_product, config=config, interpret=plan.interpret
            )
            trials[config] = Trial(kernel, tiled, _TOLERANCE, plan.calls)
        contests.append(Contest("nvfp4", shape, plan.rows, trials))
    return contests


def against_peers(plan: Plan, folder: Path) -> list[Contest]:
    """`matmul` as a user calls it, and a dense bf16 product in both its layouts."""
    implementation: Implementation | None = "interpret" if plan.interpret else None
    ours = functools.partial(matmul, implementation=implementation)
    contests = []
    for shape in plan.shapes:
        xs, q, expected = _problem(shape, plan.rows)
        dense = dequantize(q, jnp.bfloat16)
        forms: dict[Any, Any] = {
            None: (ours, prepare(q, implementation), _TOLERANCE),
            ("cuBLAS bf16", "x @ w"): (dense_product, dense, _DENSE_TOLERANCE),
            ("cuBLAS bf16", "x @ w.T"): (turned_product, dense.T, _DENSE_TOLERANCE),
        }
        trials = {
            key: Trial(
                f, save_problem(folder / f"{key}{shape}", xs, w, expected), limit, plan.calls
            )
            for key, (f, w, limit) in forms.items()
        }
        contests.append(Contest("nvfp4", shape, plan.rows, trials))
    return contests


def _problem(shape: Shape, rows: Sequence[int]) -> tuple[list[jax.Array], Any, list[jax.Array]]:
    """Fresh random operands, and their product by way of `dequantize`."""
    x_key, w_key = jax.random.split(jax.random.key(secrets.randbits(31)))
    q = quantize(jax.random.normal(w_key, shape[::-1]), "nvfp4").T
    x = jax.random.normal(x_key, (max(rows), shape[0]), jnp.bfloat16)
    expected = jax.device_get(x).astype("float32") @ jax.device_get(dequantize(q))
    return [x[:count] for count in rows], q, [expected[:count] for count in rows]
