"""The lossless kernels on a GPU: their settings against XLA, and the winner against cuBLAS."""

import functools
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.autotune import weight_only
from numfmt.autotune.sweeps import Shape, Sweep, Workload
from numfmt.autotune.trials import Trial, save_problem
from numfmt.lossless import Compressed, compress, decompress
from numfmt.ops import matmul
from numfmt.ops.layouts import lossless_tiles
from numfmt.ops.layouts.lossless_tiles import LosslessTiles
from pallas_kernels.weight_only import lossless_layout as packing
from pallas_kernels.weight_only.config import Config

_TOLERANCE = 2.0**-6
ON_GPU = Workload(((5120, 25600), (4096, 4096)), (1, 16), calls=16, kinds=("fixed", "tiered"))
REHEARSAL = Workload(((256, 64),), rows=(1,), calls=1, kinds=("fixed",), interpret=True)


def for_tuning(workload: Workload, folder: Path) -> list[Sweep]:
    sweeps = []
    for kind, shape in ((kind, shape) for kind in workload.kinds for shape in workload.shapes):
        xs, c, expected = _problem(kind, shape, workload.rows)
        plain, tiled = (
            save_problem(folder / f"{kind}{shape}{type(w).__name__}", xs, w, expected)
            for w in (c, jax.jit(lossless_tiles.of)(c))
        )
        xla = functools.partial(matmul, implementation="xla")
        trials: dict[Any, Trial] = {None: Trial(xla, plain, _TOLERANCE, min(workload.calls, 2))}
        for config in weight_only.candidates(kind, shape)[:3]:
            options: Any = {"config": config, "interpret": workload.interpret}
            run = functools.partial(lossless_tiles.kernel_product, **options)
            reference = functools.partial(fed_plain_bf16, **options)
            trials[config] = Trial(run, tiled, _TOLERANCE, workload.calls, reference)
        sweeps.append(Sweep(kind, shape, workload.rows, trials))
    return sweeps


def against_peers(workload: Workload, folder: Path) -> list[Sweep]:
    return weight_only.against_cublas(workload, workload.rows, _problem, decompress, folder)


def fed_plain_bf16(x: jax.Array, w: LosslessTiles, config: Config, interpret: bool) -> jax.Array:
    data = packing.pack_bf16(packing.unpack(w.layout, w.data, w.lists))
    plain = LosslessTiles(data, None, packing.LosslessLayout("bf16"), w.inputs, w.outputs)
    return lossless_tiles.kernel_product(x, plain, config, interpret)


@functools.cache  # compressing takes seconds, so tuning and the benchmark share operands
def _problem(kind: Any, shape: Shape, rows: Sequence[int]) -> tuple[list, Compressed, list]:
    x_key, w_key = jax.random.split(jax.random.key(secrets.randbits(31)))
    w = jax.random.normal(w_key, shape[::-1]).astype(jnp.bfloat16)
    x = jax.random.normal(x_key, (max(rows), shape[0]), jnp.bfloat16)
    expected = jnp.matmul(x, w.T, preferred_element_type=jnp.float32)
    return [x[:count] for count in rows], compress(w, kind).T, [expected[:count] for count in rows]
