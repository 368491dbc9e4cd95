"""The offline targets of the weight-only kernels: instructions a weight, and no spills."""

import functools
import importlib.util
from typing import Any, get_args

import jax
import jax.numpy as jnp

from numfmt.bench.offline import machine_code
from numfmt.ops import tuning_record
from numfmt.ops.backends.pallas import untuned_config
from pallas_kernels.weight_only.config import TILE_INPUTS, TILE_OUTPUTS
from pallas_kernels.weight_only.layout import FLOAT_KINDS, Kind, Layout

_INPUTS, _OUTPUTS = 8192, 28672
_PLAIN = [Layout(kind) for kind in get_args(Kind)]
FORMS = [
    *((layout, rows) for layout in _PLAIN for rows in (1, 2048)),
    (Layout("int4", int4_group=32, float16_scales=True), 16),
    *((Layout(kind, lookup=True), 16) for kind in FLOAT_KINDS),
]


def check_tools() -> None:
    if obstacle := tuning_record.why_no_interpreter():
        raise ValueError(obstacle)
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        raise ValueError(
            "compiling without a GPU needs the offline extra: pip install '.[offline]'"
        )


def count(layout: Layout, rows: int) -> dict[str, Any]:
    from pallas_kernels.weight_only import kernel

    tiles = _INPUTS // TILE_INPUTS, _OUTPUTS // TILE_OUTPUTS, layout.tile_words
    config = untuned_config(rows, _INPUTS, _OUTPUTS)
    code = machine_code(
        functools.partial(kernel.matmul, layout=layout, config=config),
        jax.ShapeDtypeStruct((rows, _INPUTS), jnp.bfloat16),
        jax.ShapeDtypeStruct(tiles, jnp.uint32),
        jax.ShapeDtypeStruct((_OUTPUTS,), jnp.float32),
    )
    products = sum(n for op, n in code.main_loop.items() if op.startswith("HGMMA") and "BF16" in op)
    return {
        "kernel": layout.kind + f" in groups of {layout.group}" * (layout.kind == "int4"),
        "decoder": "table" if layout.lookup else "arithmetic",
        "rows": rows,
        "instructions": code.main_loop.total() / (8 * products),  # a thread gives a wgmma 8 weights
        "budget": 5 if layout.planes == 1 else 8,
        "registers": code.registers,
        "spilled_bytes": code.spilled_bytes,
        "serialized": code.serialized,
    }
