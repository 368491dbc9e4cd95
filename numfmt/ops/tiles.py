"""The weight layout of the Hopper kernels, and the way to and from it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats import Format, IntFormat, decode
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import BF16, E2M1, E4M3, E8M0, FP16
from numfmt.ops import words, xla
from numfmt.ops.launch import per_device
from numfmt.ops.scaled import has_outer_scales
from numfmt.ops.words import Words
from numfmt.quant import Scheme
from numfmt.quant.qarray import static
from pallas_kernels.weight_only.config import TILE_OUTPUTS, Config
from pallas_kernels.weight_only.layout import Kind, Layout, pack, unpack

SUPPORTED = (
    "nvfp4, mxfp4, int4 in groups of a multiple of 32 with 16-bit scales, "
    "and fp8 or int8 scaled per channel or tensor"
)
_UINT4, _INT8 = IntFormat(4, signed=False), IntFormat(8)
_ELEMENTS: dict[str, Any] = {
    "nvfp4": E2M1,
    "mxfp4": E2M1,
    "int4": _UINT4,
    "fp8": E4M3,
    "int8": _INT8,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tiles:
    """One `[K, N]` matrix. `column_scale` is as in `Words`, padded to whole tiles."""

    data: jax.Array
    column_scale: jax.Array
    layout: Layout = static()
    inputs: int = static()
    outputs: int = static()


def kind_of(scheme: Scheme) -> Kind | None:
    """Which decoder reads this scheme, if any does."""
    element, scales = scheme.element, scheme.scale_format
    if has_outer_scales(scheme):
        return "fp8" if element == E4M3 else "int8" if element == _INT8 else None
    if not isinstance(scheme.block, int) or scheme.block % 16:
        return None
    if element == E2M1 and scales == E4M3:
        return "nvfp4"
    if scheme.block % 32 or scheme.two_level:
        return None
    if element == _UINT4 and scales in (BF16, FP16):
        return "int4"
    return "mxfp4" if element == E2M1 and scales == E8M0 else None


def of(w: Words | Tiles, inputs: int, lookup: bool) -> Tiles:
    """`w` as tiles; if it is not yet, then for the decoder that `lookup` names."""
    if isinstance(w, Tiles):
        return w
    kind, scale_format = kind_of(w.scheme), w.scheme.scale_format
    assert kind is not None and scale_format is not None
    layout = Layout(kind, lookup)
    if kind == "int4":
        group = math.gcd(128, w.scheme.block)  # type: ignore[arg-type]
        layout = Layout(kind, int4_group=group, float16_scales=scale_format == FP16)
    codes = (words.all_codes(w)[:inputs] >> 32 - w.scheme.element.bits).astype(jnp.uint8).T
    if layout.group is None:
        return _packed(layout, codes, None, w.column_scale)

    def by_group(per_block: jax.Array | None, absent: int) -> jax.Array:
        assert layout.group is not None
        groups = -(-inputs // layout.group)
        if per_block is None:
            return jnp.full((len(codes), groups), absent, jnp.uint32)
        return per_block.repeat(-(-w.block // layout.group), 0)[:groups].T.astype(jnp.uint32)

    scales = by_group(w.scale, scale_format.bias << scale_format.mantissa_bits)
    # The product's column is NaN in any case, and not every decoder reads a NaN scale as one.
    column_scale = jnp.where(
        jnp.isnan(decode(scales, scale_format)).any(1), jnp.nan, w.column_scale
    )
    if kind != "int4":
        return _packed(layout, codes, scales.astype(jnp.uint8), column_scale)
    zeros = by_group(w.zero, w.scheme.implied_zero) | 0x4300
    return _packed(layout, codes, zeros << 16 | scales, column_scale)


def side_by_side(parts: Sequence[Tiles], lookup: bool) -> Tiles:
    codes, terms = zip(*(unpack(w.layout, w.data, w.outputs, w.inputs) for w in parts), strict=True)
    column_scale = jnp.concatenate([w.column_scale[: w.outputs] for w in parts])
    joined = None if terms[0] is None else jnp.concatenate(terms)
    return _packed(
        dataclasses.replace(parts[0].layout, lookup=lookup),
        jnp.concatenate(codes),
        joined,
        column_scale,
    )


def _packed(
    layout: Layout, codes: jax.Array, terms: jax.Array | None, column_scale: jax.Array
) -> Tiles:
    padded = pad_axis(column_scale, TILE_OUTPUTS)
    return Tiles(pack(layout, codes, terms), padded, layout, codes.shape[1], len(codes))


def xla_product(x: jax.Array, w: Tiles) -> jax.Array:
    """The kernels' twin: decode the whole matrix, then multiply."""
    layout = w.layout
    codes, terms = unpack(layout, w.data, w.outputs, w.inputs)
    values = decode(codes, _ELEMENTS[layout.kind])
    if terms is not None and layout.group is not None:
        terms = terms.repeat(layout.group, 1)[:, : w.inputs]
        if layout.kind == "int4":
            values -= decode(terms >> 16, _UINT4)
        formats: dict[str, Format] = {"nvfp4": E4M3, "mxfp4": E8M0}
        values *= decode(terms, formats.get(layout.kind, FP16 if layout.float16_scales else BF16))
    return xla.dense_product(x, values.T) * w.column_scale[None, : w.outputs]


def kernel_product(x: jax.Array, w: Tiles, config: Config, interpret: bool) -> jax.Array:
    from pallas_kernels.weight_only import kernel  # Pallas takes a second to import

    options = {"layout": w.layout, "config": config, "interpret": interpret}
    return per_device(kernel.matmul, x, w.data, w.column_scale, **options)[:, : w.outputs]
