"""The weight-only kernels on a GPU: their settings against XLA, and the winner against cuBLAS."""

import dataclasses
import functools
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.autotune.sweeps import PROOF, Shape, Sweep, Workload, dense_product, transposed_product
from numfmt.autotune.trials import Trial, save_problem
from numfmt.ops import matmul, prepare
from numfmt.ops.backends.pallas import untuned_config
from numfmt.ops.choice import Implementation
from numfmt.ops.layouts import tiles
from numfmt.ops.layouts.tiles import Tiles
from numfmt.ops.layouts.unpacked import interchanged
from numfmt.ops.prepared import as_prepared
from numfmt.quant import QArray, dequantize, quantize
from pallas_kernels import architectures
from pallas_kernels.weight_only.config import TILE_INPUTS, TILE_OUTPUTS, Config
from pallas_kernels.weight_only.layout import FLOAT_KINDS

_TOLERANCE = 2.0**-5  # INT4's weights are rounded to bf16, as are all in the XLA form
_PREFILL_ROWS = 2048

# The up projection of a 70B Llama, and the down and output projections of an 8B.
ON_GPU = Workload(
    ((8192, 28672), (14336, 4096), (4096, 4096)),
    rows=(1, 16, 64),
    calls=16,
    kinds=("nvfp4", "mxfp4", "int4", "fp8", "int8", "nf4"),
)
REHEARSAL = Workload(((256, 128),), rows=(1,), calls=1, kinds=("mxfp4",), interpret=True)


def candidates(kind: str, shape: Shape) -> list[Config]:
    """The default, and then tiled forms where there are blocks to spare, or else finer splits."""
    plain = untuned_config(1, *shape, architectures.needs_mma())
    changed = functools.partial(dataclasses.replace, plain)
    if shape[1] // TILE_OUTPUTS < 2 * architectures.multiprocessors():
        others = [changed(split=n) for n in (2, 4, 8) if 2 * n * TILE_INPUTS <= shape[0]]
    elif plain.mma:
        others = [changed(tiles=2), changed(stages=2), changed(stages=4)]
    else:
        others = [Config(2), Config(tiles=2), Config(2, tiles=2), Config(2, split=2, tiles=4)]
    looked_up = [changed(lookup=True)] * (kind in FLOAT_KINDS)
    portable = [changed(stages=3, mma=True)] * (kind != "tiered")
    return list(dict.fromkeys([plain, *portable, *others, *looked_up]))


def _prefill_candidates() -> list[Config]:
    portable = Config(tiles=2, mma=True)
    if not architectures.needs_mma():
        return [Config(2, tiles=2), Config(2), portable]
    return [portable, Config(mma=True)]


def for_tuning(workload: Workload, folder: Path) -> list[Sweep]:
    one = np.float32(1)
    true = save_problem(folder / "proof", [one], one, [one])
    prefill = dataclasses.replace(workload, rows=(256, _PREFILL_ROWS), calls=2)
    sweeps = []
    for kind in workload.kinds:
        proof = Trial(functools.partial(_proof, kind, workload.interpret), true, 0, calls=1)
        rounds = [(workload, shape, candidates(kind, shape)) for shape in workload.shapes]
        if not workload.interpret:
            rounds.append((prefill, workload.shapes[-1], _prefill_candidates()))
        for each, shape, configs in rounds:
            trials = _trials(kind, shape, configs, each, folder / f"{kind}{shape}{each.rows}")
            trials |= {PROOF: proof} if kind in FLOAT_KINDS else {}
            sweeps.append(Sweep(kind, shape, each.rows, trials))
    return sweeps


def against_peers(workload: Workload, folder: Path) -> list[Sweep]:
    rows = workload.rows if workload.interpret else (1, 16, _PREFILL_ROWS)
    return against_cublas(workload, rows, _problem, lambda q: dequantize(q, jnp.bfloat16), folder)


def against_cublas(
    workload: Workload, rows: Sequence[int], problem: Any, decoded: Any, folder: Path
) -> list[Sweep]:
    """`matmul` as a user calls it, and a dense bf16 product in both its layouts."""
    implementation: Implementation | None = "interpret" if workload.interpret else None
    shape = workload.shapes[0]
    ours, sweeps = functools.partial(matmul, implementation=implementation), []
    peers: dict[Any, Trial] = {}

    def trial(name: Any, function: Any, *operands: Any) -> Trial:
        path = save_problem(folder / str(name), *operands)
        return Trial(function, path, _TOLERANCE, min(workload.calls, 8))

    for kind in workload.kinds:
        xs, q, expected = problem(kind, shape, rows)
        if not peers:
            dense = decoded(q)
            for form, w in (dense_product, dense), (transposed_product, dense.T):
                peers["cuBLAS bf16", form.__name__] = trial(form.__name__, form, xs, w, expected)
        trials = {None: trial(kind, ours, xs, prepare(q, implementation), expected), **peers}
        sweeps.append(Sweep(kind, shape, rows, trials))
    return sweeps


def _trials(
    kind: str, shape: Shape, configs: list[Config], workload: Workload, folder: Path
) -> dict[Any, Trial]:
    folder.mkdir()
    xs, q, expected = _problem(kind, shape, workload.rows)
    plain = prepare(q, "xla")
    xla = functools.partial(matmul, implementation="xla")
    problem = save_problem(folder / "xla", xs, plain, expected)
    trials: dict[Any, Trial] = {None: Trial(xla, problem, _TOLERANCE, min(workload.calls, 4))}
    lay_out = jax.jit(
        lambda q, lookup: tiles.of(interchanged(as_prepared(q)._layout, shape[1]), lookup),
        static_argnums=1,
    )
    for lookup in {config.lookup for config in configs}:
        w = lay_out(q, lookup)
        save_problem(folder / f"{lookup=}", xs, w, expected)
    for config in configs:
        options: Any = {"config": config, "interpret": workload.interpret}
        trials[config] = Trial(
            functools.partial(tiles.kernel_product, **options),
            folder / f"lookup={config.lookup}",
            _TOLERANCE,
            workload.calls,
            identical_to=functools.partial(untiled_and_unpaired, **options),
        )
    return trials


def untiled_and_unpaired(x: jax.Array, w: Tiles, config: Config, interpret: bool) -> jax.Array:
    """Each half of the outputs in a launch of its own, one group a block, at the same split."""
    halves = zip(jnp.split(w.data, 2, 1), jnp.split(w.column_scale, 2), strict=True)
    parts = [Tiles(data, scale, w.layout, w.inputs, len(scale)) for data, scale in halves]
    plain = Config(split=config.split, mma=config.mma)
    return jnp.hstack([tiles.kernel_product(x, part, plain, interpret) for part in parts])


def _proof(kind: Any, interpret: bool, *_: Any) -> jax.Array:
    from pallas_kernels.weight_only import proof

    needs_mma = architectures.needs_mma(interpret)
    bodies = (False, True) if kind == "fp8" and not needs_mma else (needs_mma,)
    return jnp.stack([proof.decoders_agree(kind, interpret, mma) for mma in bodies]).all()


def _problem(kind: str, shape: Shape, rows: Sequence[int]) -> tuple[list, QArray, list]:
    """Fresh random operands, and their product by way of `dequantize`."""
    x_key, w_key = jax.random.split(jax.random.key(secrets.randbits(31)))
    q = quantize(jax.random.normal(w_key, shape[::-1]), kind).T
    x = jax.random.normal(x_key, (max(rows), shape[0]), jnp.bfloat16)
    expected = jnp.matmul(x.astype(jnp.float32), dequantize(q), precision="highest")
    return [x[:count] for count in rows], q, [expected[:count] for count in rows]
