"""The weight-only kernel on a GPU: tuning it against XLA, and timing it against cuBLAS."""

import dataclasses
import functools
import itertools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.bench.timing import Timing
from numfmt.bench.trials import Outcome, Trial, run_trials, save_problem
from numfmt.ops import matmul, prepare, tiles
from numfmt.ops.choice import HOPPER_SMS, Implementation, untuned_config
from numfmt.quant import dequantize, quantize
from pallas_kernels.weight_only.config import TILE_INPUTS, TILE_OUTPUTS, Config

Shape = tuple[int, int]  # inputs, outputs
_TOLERANCE = 2.0**-7  # rounding the result to bf16 costs up to 2^-9
_DENSE_TOLERANCE = 2.0**-5  # there the weights are rounded too


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to measure, and how hard."""

    shapes: tuple[Shape, ...]
    rows: tuple[int, ...]
    calls: int
    rounds: int
    interpret: bool = False


# The layers of 70B and 8B Llamas, and of SmolLM2-135M.
ON_GPU = Plan(
    ((8192, 28672), (4096, 14336), (14336, 4096), (4096, 4096), (4096, 1024), (576, 1536)),
    rows=(1, 16, 64),
    calls=32,
    rounds=3,
)
REHEARSAL = Plan(((256, 64),), rows=(1,), calls=1, rounds=1, interpret=True)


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


def trial_count(plan: Plan) -> int:
    return sum(1 + len(candidates(shape)) for shape in plan.shapes)


def tune(plan: Plan, folder: Path, on_trial: Callable[[], None]) -> list[dict[str, Any]]:
    """A case for the admission record at each shape and row count."""
    trials: dict[tuple[Shape, Config | None], Trial] = {}
    for shape in plan.shapes:
        xs, q, expected = _problem(shape, plan.rows)
        plain = save_problem(folder / f"xla{shape}", xs, prepare(q, "xla"), expected)
        tiled = save_problem(
            folder / f"kernel{shape}", xs, prepare(q, "interpret")._layout, expected
        )
        xla = functools.partial(matmul, implementation="xla")
        trials[shape, None] = Trial(xla, plain, _TOLERANCE, min(plan.calls, 8))
        for config in candidates(shape):
            kernel = functools.partial(
                tiles.kernel_product, config=config, interpret=plan.interpret
            )
            trials[shape, config] = Trial(kernel, tiled, _TOLERANCE, plan.calls)
    outcomes = dict(zip(trials, run_trials([*trials.values()], plan.rounds, on_trial), strict=True))
    return [
        {"kernel": "nvfp4", "rows": rows, "inputs": shape[0], "outputs": shape[1]}
        | verdict({config: outcomes[shape, config] for config in [None, *candidates(shape)]}, index)
        for shape in plan.shapes
        for index, rows in enumerate(plan.rows)
    ]


def verdict(outcomes: dict[Config | None, Outcome], index: int) -> dict[str, Any]:
    """The fastest right setting, admitted if it beats XLA's outcome, which has the key None."""
    times = {config: _microseconds(outcome, index) for config, outcome in outcomes.items()}
    xla_us = times.pop(None)
    right = {config: us for config, us in times.items() if config and us}
    best = min(right, key=right.__getitem__, default=None)
    return {
        "config": best and dataclasses.asdict(best),
        "admitted": bool(best and xla_us and right[best] < xla_us),
        "kernel_us": best and right[best],
        "xla_us": xla_us,
        "failures": [f"{k or 'XLA'} {o.failure}" for k, o in outcomes.items() if o.failure],
    }


def against_cublas(plan: Plan, folder: Path) -> list[dict[str, Any]]:
    """`matmul` as a user calls it, and a dense bf16 product in the faster of its two layouts."""
    implementation: Implementation | None = "interpret" if plan.interpret else None
    ours = functools.partial(matmul, implementation=implementation)
    results = []
    for shape in plan.shapes:
        xs, q, expected = _problem(shape, plan.rows)
        dense = dequantize(q, jnp.bfloat16)
        forms: list[tuple[Any, Any, float]] = [
            (ours, prepare(q, implementation), _TOLERANCE),
            (_dense_product, dense, _DENSE_TOLERANCE),
            (_turned_product, dense.T, _DENSE_TOLERANCE),
        ]
        for index, (function, w, tolerance) in enumerate(forms):
            problem = save_problem(folder / f"{index}{shape}", xs, w, expected)
            results.append(Trial(function, problem, tolerance, plan.calls))
    outcomes = iter(run_trials(results, plan.rounds))
    table = []
    for inputs, outputs in plan.shapes:
        kernel, *cublas = group = list(itertools.islice(outcomes, 3))
        for index, rows in enumerate(plan.rows):
            us = _microseconds(kernel, index)
            dense_us = min(filter(None, (_microseconds(o, index) for o in cublas)), default=None)
            table.append(
                {"rows": rows, "inputs": inputs, "outputs": outputs, "us": us, "dense_us": dense_us}
                | {"speedup": us and dense_us and round(dense_us / us, 2)}
                | {"failures": [outcome.failure for outcome in group if outcome.failure]}
            )
    return table


def _problem(shape: Shape, rows: Sequence[int]) -> tuple[list[jax.Array], Any, list[jax.Array]]:
    """Fresh random operands, and their product by way of `dequantize`."""
    x_key, w_key = jax.random.split(jax.random.key(secrets.randbits(31)))
    q = quantize(jax.random.normal(w_key, shape[::-1]), "nvfp4").T
    x = jax.random.normal(x_key, (max(rows), shape[0]), jnp.bfloat16)
    expected = jax.device_get(x).astype("float32") @ jax.device_get(dequantize(q))
    return [x[:count] for count in rows], q, [expected[:count] for count in rows]


def _dense_product(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w


def _turned_product(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w.T


def _microseconds(outcome: Outcome, index: int) -> float | None:
    timing: Timing | None = outcome.timings[index] if outcome.timings else None
    return None if timing is None else round(timing.median * 1e6, 2)
