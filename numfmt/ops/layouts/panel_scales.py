"""The scales and offsets of a matrix, in the one array that the native kernels read."""

import jax
import jax.numpy as jnp

from numfmt.formats import Format, decode, encode
from numfmt.formats.decoding import codes_of
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import BF16, E4M3, E8M0, FP16, FP32
from numfmt.native.panels import ScaleType, by_column, by_panel
from numfmt.ops.layouts.terms import Nested, Terms, nested_blocks, stay_nested
from numfmt.quant import Scheme
from numfmt.quant.scale_codes import decode_scales, encode_scales

_PLAIN: dict[Format, ScaleType] = {
    E4M3: ScaleType.E4M3,
    E8M0: ScaleType.E8M0,
    BF16: ScaleType.BF16,
    FP16: ScaleType.FP16,
    FP32: ScaleType.FP32,
}
_WITH_OFFSETS: dict[Format, ScaleType] = {
    FP16: ScaleType.FP16_WITH_OFFSETS,
    FP32: ScaleType.FP32_WITH_OFFSETS,
}
_SIGN = 0x80  # Flipping it adds 128 to a signed byte.


def scale_type(scheme: Scheme) -> ScaleType:
    """Choose how the kernels read a scheme's scales and offsets."""
    if scheme.nested is None or not stay_nested(scheme):
        return (_WITH_OFFSETS if scheme.offsets else _PLAIN)[_held_as(scheme)]
    if not scheme.offsets:
        return ScaleType.NESTED
    fits_nibbles = scheme.nested.range[1] < 16
    return ScaleType.NESTED_NIBBLES_WITH_OFFSETS if fits_nibbles else ScaleType.NESTED_WITH_OFFSETS


def pack(scale: Terms, offset: Terms | None, scheme: Scheme, blocks: int, lanes: int) -> jax.Array:
    """Lay out `[N, blocks]` terms by panel. Blocks that they lack are zero."""
    given: list = [scale] if offset is None else [scale, offset]
    if isinstance(scale, Nested):
        return _pack_nested(given, scheme, blocks, lanes)
    assert scheme.scale_format is not None
    codes = _recoded_scales(_interleaved(given, blocks), scheme.scale_format, _held_as(scheme))
    return by_panel(codes, lanes)


def unpack(
    packed: jax.Array, scheme: Scheme, blocks: int, lanes: int
) -> tuple[Terms, Terms | None]:
    """Undo `pack`, to the scales and the offsets of so many blocks."""
    count = 1 + scheme.offsets
    found: list
    if stay_nested(scheme):
        found = _unpack_nested(packed, scheme, blocks, lanes)
    else:
        assert scheme.scale_format is not None
        codes = _recoded_scales(by_column(packed, lanes), _held_as(scheme), scheme.scale_format)
        found = _separated(codes, count, blocks)
    return found[0], found[1] if scheme.offsets else None


def recoded(codes: jax.Array, old: Format, new: Format) -> jax.Array:
    """Convert codes between two formats, one of which holds every value of the other."""
    if old == new:
        return codes
    values = decode(codes, old)
    return codes_of(values, FP32) if new == FP32 else encode(values, new, saturate=False)


def _pack_nested(given: list[Nested], scheme: Scheme, blocks: int, lanes: int) -> jax.Array:
    super_blocks = -(-blocks // nested_blocks(scheme))
    multiples = [each.multiples.view(jnp.uint8) for each in given]
    if scale_type(scheme) == ScaleType.NESTED:
        multiples = [multiples[0] ^ _SIGN]
    elif scale_type(scheme) == ScaleType.NESTED_NIBBLES_WITH_OFFSETS:
        multiples = [multiples[0] | multiples[1] << 4]
    units = by_panel(_interleaved([each.units for each in given], super_blocks), lanes)
    rest = by_panel(_interleaved(multiples, super_blocks * nested_blocks(scheme)), lanes)
    parts = [each.reshape(len(rest), super_blocks, -1) for each in (units.view(jnp.uint8), rest)]
    return jnp.concatenate(parts, 2).reshape(len(rest), -1)


def _unpack_nested(packed: jax.Array, scheme: Scheme, blocks: int, lanes: int) -> list[Nested]:
    count = 1 + scheme.offsets
    in_nibbles = scale_type(scheme) == ScaleType.NESTED_NIBBLES_WITH_OFFSETS
    block_bytes = 1 if in_nibbles else count
    unit_bytes = 2 * count * 2 * lanes
    super_block_bytes = unit_bytes + nested_blocks(scheme) * block_bytes * 2 * lanes
    parts = jnp.split(packed.reshape(len(packed), -1, super_block_bytes), [unit_bytes], 2)
    units, rest = (each.reshape(len(packed), -1) for each in parts)
    multiples = _separated(by_column(rest, lanes), block_bytes, blocks)
    if in_nibbles:
        multiples = [multiples[0] & 15, multiples[0] >> 4]
    elif not scheme.offsets:
        multiples = [multiples[0] ^ _SIGN]
    super_blocks = -(-blocks // nested_blocks(scheme))
    each_units = _separated(by_column(units.view(jnp.uint16), lanes), count, super_blocks)
    pairs = zip(multiples, each_units, strict=True)
    return [Nested(each.view(jnp.int8), its_units) for each, its_units in pairs]


def _interleaved(arrays: list[jax.Array], length: int) -> jax.Array:
    """Pad the rows of each array to `length`, and take one item from each in turn."""
    padded = jnp.stack([pad_axis(each, length) for each in arrays], 2)
    return padded.reshape(len(padded), -1)


def _separated(joined: jax.Array, count: int, length: int) -> list[jax.Array]:
    """Undo `_interleaved` for `count` arrays, and cut their rows to `length`."""
    return [joined[:, index : length * count : count] for index in range(count)]


def _held_as(scheme: Scheme) -> Format:
    """Return the format in which the kernels read terms that have one level."""
    fmt = scheme.scale_format
    assert fmt is not None
    if scheme.offsets:
        return fmt if fmt in _WITH_OFFSETS else FP32
    if fmt in _PLAIN:
        return fmt
    fits_bf16 = fmt.precision <= BF16.precision and fmt.smallest >= 2.0**BF16.min_exponent
    return BF16 if fits_bf16 else FP32


def _recoded_scales(codes: jax.Array, old: Format, new: Format) -> jax.Array:
    """Convert scales as `recoded` does. Those of a format with no NaN may yet mark one."""
    if old.has_nan and new.has_nan:
        return recoded(codes, old, new)
    return encode_scales(decode_scales(codes, old), new)
