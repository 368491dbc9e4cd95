"""A quantized matrix laid out for the native kernels, and the decoder that suits its format."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat, Format, IntFormat, decode
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import BF16, E4M3, E8M0, FP16, FP32
from numfmt.native import panels as packing
from numfmt.native.panels import RUN, STEP, DecoderKind, ScaleType, Settings, Weight
from numfmt.native.partitioning import Dimensions, Shard, per_shard, whole_units
from numfmt.ops.layouts import panel_scales, terms
from numfmt.ops.layouts.panel_scales import recoded
from numfmt.ops.layouts.unpacked import Unpacked, input_units
from numfmt.ops.layouts.words import fits_half, plane_widths
from numfmt.quant import Scheme, platforms
from numfmt.quant.qarray import static

_WIDE = {BF16: DecoderKind.BF16, FP16: DecoderKind.FP16}
_INTEGER_DECODERS = DecoderKind.INTEGERS, DecoderKind.BYTE_TABLE
_SPARSE = 1 / 8  # a column is sparse if under this share of its weights are not zero


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Panels:
    """One `[K, N]` matrix. Each block is padded to whole steps."""

    weight: Weight
    scheme: Scheme = static()
    block: int = static()
    inputs: int = static()
    outputs: int = static()
    lanes: int = static()

    @property
    def granule(self) -> int:
        return 2 * self.lanes

    def unpacked(self, start: jax.Array | int, width: int) -> Unpacked:
        first = start // self.granule
        count = -(-width // self.granule)
        w = jax.tree.map(lambda leaf: packing.panels_of(leaf, first, count), self.weight)
        element = self.scheme.element
        lanes = self.lanes
        decoder = _decoding(self.scheme)[0].decoder
        if element.bits > 8:
            values = packing.from_streams(w.planes[0], _held_as(element).bits, lanes)
            codes = recoded(packing.by_column(values, lanes), _held_as(element), element)
        else:
            codes = jnp.zeros((), jnp.uint8)
            for plane, bits in zip(w.planes, plane_widths(element.bits), strict=True):
                codes = (codes << bits) | packing.unpack(plane, bits, decoder, lanes)
            codes ^= _sign_bit(element)
        if _spare(self.block, self.inputs):
            codes = codes[:, _places(self.block, self.inputs)]
        scale = zero = offset = None
        if w.scale is not None:
            blocks = -(-self.inputs // self.block)
            scale, offset = panel_scales.unpack(w.scale, self.scheme, blocks, lanes)
        if w.zero is not None:
            zero = packing.by_column(w.zero, lanes) ^ _sign_bit(element)
        ones = jnp.ones(len(codes), jnp.float32)
        column_scale = ones if w.column_scale is None else w.column_scale.reshape(-1)
        codes = codes[:, : self.inputs]
        whole = Unpacked(codes, scale, zero, column_scale, self.scheme, self.block, offset)
        return whole.unpacked(0, width)

    def operands(self, x: jax.Array) -> tuple[jax.Array, Weight, Settings]:
        """Return what the kernel takes: the padded activations, the weight and the settings."""
        settings, table = _decoding(self.scheme)
        is_scaled = self.weight.scale is not None
        scale_type = panel_scales.scale_type(self.scheme) if is_scaled else ScaleType.NONE
        padded = self.block + _spare(self.block, self.inputs)
        if padded != self.block:
            blocks = pad_axis(x, self.block).reshape(len(x), -1, self.block)
            x = pad_axis(blocks, STEP).reshape(len(x), -1)
        steps = -(-x.shape[1] // RUN) * RUN // STEP
        settings = settings._replace(
            scale_type=scale_type,
            steps=steps,
            block_steps=steps if self.block >= self.inputs else padded // STEP,
            factor=settings.factor * (256 if scale_type == ScaleType.E4M3 else 1),
            nested_blocks=terms.nested_blocks(self.scheme),
        )
        return x, self.weight._replace(table=table), settings

    def dimensions(self) -> Dimensions:
        w = self.weight
        by_block = "n k" if self.block < self.inputs else "n _"
        names = (
            ["_ n k" for _ in w.planes],
            [by_block for each in (w.scale, w.zero) if each is not None],
            ["n _" for each in (w.column_scale, w.norms) if each is not None],
        )
        inputs = input_units(self.inputs, self.block, self.scheme, RUN)
        if _spare(self.block, self.inputs):
            inputs = 1
        return Dimensions(names, {"k": inputs, "n": whole_units(self.outputs, self.granule)})

    def share(self, inputs: int, outputs: int) -> "Panels":
        """Keep the norms of whole columns, which can only make the kernel more careful."""
        own = self.inputs // inputs
        return dataclasses.replace(
            self, inputs=own, outputs=self.outputs // outputs, block=min(self.block, own)
        )


def of(w: Unpacked, lanes: int) -> Panels:
    """Pack a matrix into panels, for vectors of so many `lanes`."""
    element = w.scheme.element
    fmt = w.scheme.scale_format
    outputs, inputs = w.codes.shape
    decoder = _decoding(w.scheme)[0].decoder
    if decoder == DecoderKind.FLOATS and element.has_nan:
        w = w.with_nan_columns(w.codes, element)
    if w.scale is not None and not isinstance(w.scale, terms.Nested) and fmt in (E4M3, E8M0):
        w = w.with_nan_columns(w.scale, fmt)

    codes = w.codes
    if _spare(w.block, inputs):
        codes = pad_axis(pad_axis(codes, w.block).reshape(outputs, -1, w.block), STEP)
    codes = pad_axis(codes.reshape(outputs, -1), RUN)
    if element.bits > 8:
        values = packing.by_panel(recoded(codes, element, _held_as(element)), lanes)
        planes = [packing.to_streams(values, _held_as(element).bits, lanes)]
    else:
        codes = codes ^ _sign_bit(element)
        widths = plane_widths(element.bits)
        planes = [
            packing.pack(codes >> sum(widths[index + 1 :]), bits, decoder, lanes)
            for index, bits in enumerate(widths)
        ]

    # The padding of K may begin one more block.
    blocks = 1 if w.block >= inputs else -(-codes.shape[1] // (w.block + -w.block % STEP))
    scale = zero = column_scale = None
    if w.scale is not None:
        scale = panel_scales.pack(w.scale, w.offset, w.scheme, blocks, lanes)
    if w.zero is not None:
        zero = packing.by_panel(pad_axis(w.zero ^ _sign_bit(element), blocks), lanes)
    if (fmt is not None and not w.scheme.nested) or decoder == DecoderKind.FLOATS:
        column_scale = packing.by_panel(w.column_scale[:, None], lanes)
    weight = Weight(tuple(planes), scale, zero, column_scale)
    panels = Panels(weight, w.scheme, w.block, inputs, outputs, lanes)
    if decoder not in _INTEGER_DECODERS:
        return panels
    norms = platforms.on_platforms(panels, cpu=_panel_norms, default=_unknown_norms)
    return dataclasses.replace(panels, weight=weight._replace(norms=norms))


def _panel_norms(w: Panels) -> jax.Array:
    """Compute, for each panel, the size of its outputs when each input is off by one.

    The kernel compares that with the outputs, to find where 16-bit activations were too coarse.
    Infinity makes it always use more bits. A sparse column needs that, since its output may
    depend on one small input, while the outputs beside it are large.
    """
    names, units = w.dimensions()
    squares, sums, nonzero = per_shard(
        _column_sums, [lax.stop_gradient(w)], names, "_ n", units, _unknown_sums
    )
    underflowed = squares == 0
    always = (nonzero > 0) & ((nonzero < _SPARSE * w.inputs) | underflowed)
    # Errors of random signs add as squares, but those of equal inputs add as they are.
    by_column = jnp.where(always, jnp.inf, squares), jnp.square(sums)
    random, equal = (packing.by_panel(each[:, None], w.lanes).sum(1) for each in by_column)
    return jnp.sqrt(jnp.maximum(random, equal))[:, None]


def _column_sums(shard: Shard, w: Panels) -> jax.Array:
    w = w.share(shard.count("k"), shard.count("n"))
    operands = w.operands(jnp.ones((1, w.inputs), jnp.float32))
    return shard.sum(packing.column_sums(*operands, w.outputs), "k")


def _unknown_sums(w: Panels) -> jax.Array:
    return jnp.full((3, w.outputs), jnp.inf, jnp.float32)


def _unknown_norms(w: Panels) -> jax.Array:
    """Stand in for the norms on another platform, where the kernels cannot run."""
    return jnp.full((-(-w.outputs // w.granule), 1), jnp.inf, jnp.float32)


def _spare(block: int, inputs: int) -> int:
    """Count the inputs of padding that make a block a whole number of steps."""
    return 0 if block >= inputs else -block % STEP


def _places(block: int, inputs: int) -> np.ndarray:
    """Return the position of each input, once blocks are padded."""
    return np.arange(inputs) + np.arange(inputs) // block * _spare(block, inputs)


def _sign_bit(fmt: Format) -> int:
    """Return the bit whose flip makes signed integers unsigned, as the integer dot needs them."""
    return 1 << (fmt.bits - 1) if isinstance(fmt, IntFormat) and fmt.signed else 0


def _held_as(element: Format) -> Format:
    """Return the format in which the kernels read elements of more than 8 bits."""
    return element if element in _WIDE else FP32


@functools.cache
def _decoding(scheme: Scheme) -> tuple[Settings, np.ndarray | None]:
    """Choose the fastest decoder for a scheme. Return its settings, and its table if it has one."""
    fmt = scheme.element
    if fmt.bits > 8:
        return Settings(_WIDE.get(fmt, DecoderKind.FP32), fmt.bits), None  # type: ignore[arg-type]
    if isinstance(fmt, IntFormat):
        middle = 1 << (fmt.bits - 1)
        zero = 0 if scheme.offsets and not fmt.signed else middle
        return Settings(DecoderKind.INTEGERS, fmt.bits, offset=zero, largest=2 * middle - 1), None
    with jax.ensure_compile_time_eval():
        values = np.asarray(decode(np.arange(2**fmt.bits), fmt))
    if fmt.bits == 4:
        unit = float(np.nanmin(abs(values[values != 0])))
        multiples = values.astype(float) / unit
        least = multiples.min(initial=0)
        span = np.ptp([0, *multiples])
        fits_bytes = span < 256 and (multiples == np.rint(multiples)).all()
        if fits_bytes and not scheme.offsets:
            settings = Settings(DecoderKind.BYTE_TABLE, 4, 0, int(-least), int(span), factor=unit)
            return settings, (multiples - least).astype(np.uint8)
        by_byte = values.view(np.uint8).reshape(16, 4)
        return Settings(DecoderKind.FLOAT_TABLE, 4), np.append(by_byte, by_byte.T)
    if isinstance(fmt, FloatFormat) and fits_half(fmt):
        factor = 2.0 ** (15 - fmt.bias)
        return Settings(DecoderKind.FLOATS, fmt.bits, fmt.exponent_bits, factor=factor), None
    return Settings(DecoderKind.TABLE, fmt.bits), values
