"""The kernels' offline targets: instructions for each weight, no spills, and shared memory."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp

from numfmt.bench.offline import MachineCode, is_product, machine_code
from numfmt.ops.backends.weight_kernels import Quantized
from numfmt.ops.gpu import tuning_record
from numfmt.training import block_kernels, kernel_choice, presets
from pallas_kernels import architectures
from pallas_kernels.block_scaled.config import BAND
from pallas_kernels.weight_only.config import TILE_INPUTS, TILE_OUTPUTS
from pallas_kernels.weight_only.layout import FLOAT_KINDS, Kind, Layout
from pallas_kernels.weight_only.lossless_layout import LosslessLayout
from pallas_kernels.weight_only.plan import AnyLayout, fitted

Row = dict[str, Any]
_INPUTS, _OUTPUTS, _EXPERTS = 8192, 28672, 8
_STEPS, _GROUPS = _INPUTS // TILE_INPUTS, _OUTPUTS // TILE_OUTPUTS
# At full bandwidth an H100 can issue about 1.1 instructions for each bit.
_BUDGETS = {"fp8": 8, "int8": 8, "fixed": 10}
_ROLES = "activations", "weights", "gradients"
_RECIPES = {"mxfp4": presets.MXFP4Scaling(), "nvfp4": presets.NVFP4Scaling()}
_CASTS = {
    "mxfp8 cast": kernel_choice.block_casts(presets.MXFP8Scaling())[0],
    **{
        f"{name} cast of {role}": cast
        for name, recipe in _RECIPES.items()
        for role, cast in zip(_ROLES, kernel_choice.block_casts(recipe), strict=True)
    },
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
        cases += [(LosslessLayout("bf16"), 1)]
        cases += [(Layout("int4", int4_group=32, float16_scales=True), 16)]
        cases += [(Layout(kind, lookup=True), 16) for kind in FLOAT_KINDS]
        found += [functools.partial(count, *case, architecture, mma) for case in cases]
        found.append(functools.partial(count, Layout("nvfp4"), 16, architecture, mma, True))
    if architectures.has_tma(architecture):
        found += [functools.partial(count_cast, name, architecture) for name in _CASTS]
    return found


def count(layout: AnyLayout, rows: int, architecture: int, mma: bool, experts: bool = False) -> Row:
    from pallas_kernels.weight_only import kernel

    config = Quantized(layout.kind, portable=mma).default((rows, _INPUTS, _OUTPUTS), architecture)
    stack = (_EXPERTS,) * experts
    operands = [
        _of((*stack, rows, _INPUTS), jnp.bfloat16),
        *[_of(stack, jnp.int32)] * experts,
        _of((*stack, _STEPS, _GROUPS, layout.tile_words), jnp.uint32),
        _of((*stack, _OUTPUTS), jnp.float32),
    ]
    patches = _of((2**16,), jnp.uint32) if layout.kind == "fixed" else None

    def launch(patches: jax.Array | None, *operands: Any) -> jax.Array:
        if experts:
            return kernel.grouped_matmul(*operands, layout, config)  # type: ignore[call-arg]
        return kernel.matmul(*operands, layout, config, patches=patches)  # type: ignore[call-arg, misc]

    code = machine_code(launch, patches, *operands, architecture=architecture)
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
    from pallas_kernels.block_scaled.cast import SETTINGS, cast

    uses = _CASTS[name].uses
    launch = functools.partial(cast, rules=block_kernels.rules_of(uses), counted=1 - uses[0].axis)
    operands = _of((_INPUTS, _INPUTS), jnp.bfloat16), _of((2, SETTINGS), jnp.uint32)
    code = machine_code(launch, *operands, architecture=architecture)
    each = code.main_loop.total() / BAND
    row = {"kernel": name, "body": "", "decoder": "", "rows": _INPUTS, "instructions": each}
    # Without Blackwell's conversion, rounding to the nearest FP4 takes 7 for each copy.
    nearest = 40 if architectures.converts_fp4(architecture) or "fp8" in name else 54
    is_stochastic = any(use.cast.rounding == "stochastic" for use in uses)
    return row | {"budget": 80 if is_stochastic else nearest} | _resources(code)


def _resources(code: MachineCode) -> Row:
    names = "registers", "spilled_bytes", "shared_bytes", "serialized"
    return {name: getattr(code, name) for name in names}
