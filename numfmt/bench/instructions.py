"""The kernels' offline targets: instructions for each weight, no spills, and shared memory."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp

from numfmt.bench.offline import MachineCode, is_product, machine_code
from numfmt.ops import tuning_record
from numfmt.ops.backends.pallas import untuned_config, why_not_on
from pallas_kernels import architectures
from pallas_kernels.block_scaled.blocks import Recipe
from pallas_kernels.weight_only.config import TILE_INPUTS, TILE_OUTPUTS
from pallas_kernels.weight_only.layout import FLOAT_KINDS, Kind, Layout
from pallas_kernels.weight_only.lossless_layout import Lists, LosslessLayout
from pallas_kernels.weight_only.plan import AnyLayout, fitted

Row = dict[str, Any]
_INPUTS, _OUTPUTS, _EXPERTS = 8192, 28672, 8
_STEPS, _GROUPS = _INPUTS // TILE_INPUTS, _OUTPUTS // TILE_OUTPUTS
# At full bandwidth an H100 can issue about 1.1 instructions for each bit. `tiered` is not so bound.
_BUDGETS = {"fp8": 8, "int8": 8, "fixed": 10, "tiered": 32}
_CASTS = {
    "mxfp8 cast": Recipe(jnp.float8_e4m3fn),
    "nvfp4 cast of weights": Recipe(square=True),
    "nvfp4 cast of activations": Recipe(signs=0x5A3C),
    "nvfp4 cast of gradients": Recipe(stochastic=True, signs=0x5A3C),
}
_of = jax.ShapeDtypeStruct


def check_tools(architecture: int) -> None:
    if architecture not in architectures.SUPPORTED:
        known = ", ".join(map(str, sorted(architectures.SUPPORTED)))
        raise ValueError(f"there are no kernels for sm_{architecture}; use one of {known}")
    if obstacle := tuning_record.why_no_interpreter():
        raise ValueError(obstacle)
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        raise ValueError(
            "compiling without a GPU needs the offline extra: pip install '.[offline]'"
        )


def forms(architecture: int) -> list[Callable[[], Row]]:
    """Each compiles one kernel with its default settings. Hopper has both bodies."""
    found: list[Callable[[], Row]] = []
    for mma in (False, True) if architecture == architectures.HOPPER else (True,):
        layouts: list[AnyLayout] = [*map(Layout, get_args(Kind)), LosslessLayout("fixed")]
        cases = [(layout, rows) for layout in layouts for rows in (1, 16, 2048)]
        cases += [(LosslessLayout("tiered"), 1)] * (not mma) + [(LosslessLayout("bf16"), 1)]
        cases += [(Layout("int4", int4_group=32, float16_scales=True), 16)]
        cases += [(Layout(kind, lookup=True), 16) for kind in FLOAT_KINDS]
        found += [functools.partial(count, *case, architecture, mma) for case in cases]
        found.append(functools.partial(count, Layout("nvfp4"), 16, architecture, mma, True))
    if not why_not_on(architecture, "nvfp4_training"):
        found += [functools.partial(count_cast, name, architecture) for name in _CASTS]
    return found


def count(layout: AnyLayout, rows: int, architecture: int, mma: bool, experts: bool = False) -> Row:
    from pallas_kernels.weight_only import kernel

    config = untuned_config(rows, _INPUTS, _OUTPUTS, mma)
    stack = (_EXPERTS,) * experts
    operands = [
        _of((*stack, rows, _INPUTS), jnp.bfloat16),
        *[_of(stack, jnp.int32)] * experts,
        _of((*stack, _STEPS, _GROUPS, layout.tile_words), jnp.uint32),
        _of((*stack, _OUTPUTS), jnp.float32),
    ]
    stream = _of((2**26,), jnp.uint32), _of((_STEPS, _GROUPS), jnp.int32)
    patches = _of((2**16,), jnp.uint32)
    lists = {"fixed": Lists(patches), "tiered": Lists(patches, *stream)}.get(layout.kind)  # type: ignore[arg-type]

    def launch(lists: Lists | None, *operands: Any) -> jax.Array:
        if experts:
            return kernel.grouped_matmul(*operands, layout, config)  # type: ignore[call-arg]
        return kernel.matmul(*operands, layout, config, lists=lists)  # type: ignore[call-arg, misc]

    code = machine_code(launch, lists, *operands, architecture=architecture)
    # A thread gives a product 8 weights. An mma covers 8 rows, and a wgmma all.
    products = sum(n for op, n in code.main_loop.items() if is_product(op) and "BF16" in op)
    height = fitted(config, layout, rows, _STEPS, _GROUPS, architecture).rows if mma else 8
    name = layout.kind + f" in groups of {getattr(layout, 'group', 0)}" * (layout.kind == "int4")
    return {
        "kernel": name + " experts" * experts,
        "body": "mma" if mma else "wgmma",
        "decoder": "table" if getattr(layout, "lookup", 0) or name == "nf4" else "arithmetic",
        "rows": rows,
        "instructions": code.main_loop.total() / (8 * products / (height // 8)),
        "budget": _BUDGETS.get(layout.kind, 5),
    } | _resources(code)


def count_cast(name: str, architecture: int) -> Row:
    """All its instructions over the values that a thread has in a band, which bounds the loop's."""
    from pallas_kernels.block_scaled.cast import cast

    operands = _of((_INPUTS, _INPUTS), jnp.bfloat16), _of((2, 5), jnp.uint32)
    launch = functools.partial(cast, recipe=_CASTS[name])
    code = machine_code(launch, *operands, architecture=architecture)
    each = code.main_loop.total() / _CASTS[name].block
    row = {"kernel": name, "body": "", "decoder": "", "rows": _INPUTS, "instructions": each}
    return row | {"budget": None} | _resources(code)


def _resources(code: MachineCode) -> Row:
    names = "registers", "spilled_bytes", "shared_bytes", "serialized"
    return {name: getattr(code, name) for name in names}
