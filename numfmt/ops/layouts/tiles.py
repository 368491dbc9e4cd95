"""The weight layout of the GPU kernels, and the way to and from it."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats import FloatFormat, IntFormat
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import BF16, E2M1, E4M3, E8M0, FP16
from numfmt.native.launch import per_device
from numfmt.native.partitioning import Dimensions, whole_units
from numfmt.ops.layouts.terms import Nested
from numfmt.ops.layouts.unpacked import Unpacked
from numfmt.ops.scaled import has_outer_scales
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.qarray import static
from pallas_kernels.weight_only.config import TILE_INPUTS, TILE_OUTPUTS, Config
from pallas_kernels.weight_only.layout import Kind, Layout, pack, unpack

SUPPORTED = (
    "nvfp4, mxfp4, nf4, int4 in groups of a multiple of 32 with 16-bit scales "
    "and no offsets, and fp8 or int8 scaled per channel or tensor"
)
_UINT4 = IntFormat(4, signed=False)
_INT8 = IntFormat(8)
_NF4 = get_scheme("nf4")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tiles:
    """One `[K, N]` matrix. `column_scale` is as in `Unpacked`, padded to whole tiles."""

    data: jax.Array
    column_scale: jax.Array
    layout: Layout = static()
    inputs: int = static()
    outputs: int = static()

    granule = TILE_OUTPUTS

    @property
    def scheme(self) -> Scheme:
        """A scheme that reads these codes and terms. The weight's own may have longer blocks."""
        if self.layout.kind != "int4":
            return get_scheme(self.layout.kind)
        scales = FP16 if self.layout.float16_scales else BF16
        return get_scheme("int4", block=self.layout.group, scale_format=scales)

    def unpacked(self, start: jax.Array | int, width: int) -> Unpacked:
        count = -(-width // TILE_OUTPUTS)
        layout = self.layout
        data = lax.dynamic_slice_in_dim(self.data, start // TILE_OUTPUTS, count, 1)
        codes, scale = unpack(layout, data, width, self.inputs)
        zero = None
        if scale is not None and layout.kind == "int4":
            zero = ((scale >> 16) & 15).astype(jnp.uint8)
            scale = scale.astype(jnp.uint16)
        column_scale = lax.dynamic_slice_in_dim(self.column_scale, start, width)
        return Unpacked(codes, scale, zero, column_scale, self.scheme, layout.group or self.inputs)

    def dimensions(self) -> Dimensions:
        inputs = whole_units(self.inputs, TILE_INPUTS)
        return Dimensions(
            ("k n _", "n"), {"k": inputs, "n": whole_units(self.outputs, TILE_OUTPUTS)}
        )

    def share(self, inputs: int, outputs: int) -> "Tiles":
        return dataclasses.replace(
            self, inputs=self.inputs // inputs, outputs=self.outputs // outputs
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Routed:
    """One matrix of a stack, left in it. `vmap` over the owner makes one grouped launch.

    A negative owner marks rows that are padding.
    """

    owner: jax.Array
    stack: Tiles

    granule = TILE_OUTPUTS

    @property
    def scheme(self) -> Scheme:
        return self.stack.scheme

    @property
    def outputs(self) -> int:
        return self.stack.outputs

    def unpacked(self, start: jax.Array | int, width: int) -> Unpacked:
        return jax.tree.map(lambda leaf: leaf[self.owner], self.stack).unpacked(start, width)


def kind_of(scheme: Scheme) -> Kind | None:
    """Name the decoder that reads this scheme, if any does."""
    element = scheme.element
    scales = scheme.scale_format
    if has_outer_scales(scheme):
        if element == E4M3:
            return "fp8"
        return "int8" if element == _INT8 else None
    if not isinstance(scheme.block, int) or scheme.block % 16 or scheme.offsets:
        return None
    if element == E2M1 and scales == E4M3:
        return "nvfp4"
    if scheme.block % 32 or scheme.two_level:
        return None
    if (element, scales) == (_NF4.element, _NF4.scale_format) and scheme.block % 64 == 0:
        return "nf4"
    if element == _UINT4 and scales in (BF16, FP16):
        return "int4"
    return "mxfp4" if element == E2M1 and scales == E8M0 else None


def of(w: Unpacked, lookup: bool) -> Tiles:
    """Pack a matrix into tiles, for a table decoder if `lookup`, or else an arithmetic one."""
    kind = kind_of(w.scheme)
    scale_format = w.scheme.scale_format
    assert kind is not None and scale_format is not None
    layout = Layout(kind, lookup)
    if kind == "int4":
        group = math.gcd(128, w.scheme.block)  # type: ignore[arg-type]
        layout = Layout(kind, int4_group=group, float16_scales=scale_format == FP16)
    if w.scheme.element.has_nan:
        w = w.with_nan_columns(w.codes, w.scheme.element)
    outputs, inputs = w.codes.shape

    def by_group(per_block: jax.Array | None, absent: int) -> jax.Array:
        assert layout.group is not None
        groups = -(-inputs // layout.group)
        if per_block is None:
            return jnp.full((outputs, groups), absent, jnp.uint32)
        return per_block.repeat(-(-w.block // layout.group), 1)[:, :groups].astype(jnp.uint32)

    terms = None
    if layout.group is not None:
        assert isinstance(scale_format, FloatFormat)
        scale_codes = w.in_one_level().scale
        assert not isinstance(scale_codes, Nested)
        scales = by_group(scale_codes, scale_format.bias << scale_format.mantissa_bits)
        w = w.with_nan_columns(scales, scale_format)
        terms = scales if layout.has_word_terms else scales.astype(jnp.uint8)
        if kind == "int4":
            # With these bits set, a zero point reads as the bf16 value 128 + zero point.
            zeros = by_group(w.zero, w.scheme.implied_zero) | 0x4300
            terms = (zeros << 16) | scales
    padded = pad_axis(w.column_scale, TILE_OUTPUTS)
    return Tiles(pack(layout, w.codes, terms), padded, layout, inputs, outputs)


def kernel_product(x: jax.Array, w: Tiles, config: Config, interpret: bool) -> jax.Array:
    """Multiply bf16 `[rows, K]` by one matrix, on the kernel."""
    from pallas_kernels.weight_only import kernel  # Pallas takes a second to import

    options = {"layout": w.layout, "config": config, "interpret": interpret}
    return per_device(kernel.matmul, x, w.data, w.column_scale, **options)[:, : w.outputs]


def grouped_product(
    x: jax.Array, owners: jax.Array, stack: Tiles, config: Config, interpret: bool
) -> jax.Array:
    """Multiply each tile of `[tiles, rows, K]` by its owner's matrix, in one launch."""
    from pallas_kernels.weight_only import kernel

    options = {"layout": stack.layout, "config": config, "interpret": interpret}
    y = per_device(kernel.grouped_matmul, x, owners, stack.data, stack.column_scale, **options)
    return y[..., : stack.outputs]
