"""A lossless matrix laid out for the native kernels."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats.packing import pad_axis
from numfmt.lossless import Compressed, decoding
from numfmt.lossless.array import contracts_columns
from numfmt.lossless.layouts import matrix_shape
from numfmt.native import panels as packing
from numfmt.native import tiers
from numfmt.native.panels import RUN, STEP, DecoderKind, Settings, Weight
from numfmt.ops.layouts.unpacked import LOSSLESS, Unpacked, from_bf16
from numfmt.quant.qarray import static

_UNUSED = np.uint32(2**32 - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LosslessPanels:
    """One `[K, N]` matrix: a plane of signs and mantissas, and one of exponent codes or its tiers.

    The table has the low and the high byte of each code's exponent, in its place in a bf16.
    """

    weight: Weight
    inputs: int = static()
    outputs: int = static()
    lanes: int = static()

    scheme = LOSSLESS

    @property
    def granule(self) -> int:
        return 2 * self.lanes

    @property
    def _panel_weights(self) -> int:
        return 4 * self.weight.planes[0].shape[-1]

    def unpacked(self, start: jax.Array | int, width: int) -> Unpacked:
        w = self.weight
        lanes = self.lanes
        assert w.positions is not None
        first = start // self.granule
        count = -(-width // self.granule)
        size = self._panel_weights
        own = functools.partial(packing.panels_of, first=first, count=count)
        if w.starts is None:
            codes = packing.unpack(own(w.planes[1]), 4, DecoderKind.FIXED, lanes)
        else:
            ranks = packing.to_streams(tiers.decode(w.planes[1], own(w.starts), size), 8, lanes)
            codes = packing.unpack(ranks, 8, DecoderKind.FIXED, lanes)
        plain = packing.unpack(own(w.planes[0]), 8, DecoderKind.FIXED, lanes).astype(jnp.uint16)
        low, high = w.table.astype(jnp.uint16)
        exponents = ((high << 8) | low)[codes]
        bits = ((plain & 0x80) << 8) | exponents | (plain & 0x7F)
        bits = packing.by_panel(bits, lanes).reshape(-1)
        places = w.positions - jnp.asarray(first, jnp.uint32) * np.uint32(size)
        bits = bits.at[jnp.minimum(places, len(bits))].set(w.values, mode="drop")
        return from_bf16(packing.by_column(bits.reshape(count, -1), lanes)[:width, : self.inputs])

    def operands(self, x: jax.Array) -> tuple[jax.Array, Weight, Settings]:
        """Return what the kernel takes: the activations, the weight and the settings."""
        steps = self._panel_weights // (self.granule * STEP)
        decoder = DecoderKind.FIXED if self.weight.starts is None else DecoderKind.TIERED
        return x, self.weight, Settings(decoder, 12, steps=steps, block_steps=steps)


def fits(c: Compressed) -> bool:
    """Say whether positions still fit 32 bits once the matrix is padded."""
    rows, columns = matrix_shape(c._shape)
    return (rows + RUN) * (columns + RUN) < int(_UNUSED)


def of(c: Compressed, lanes: int) -> LosslessPanels:
    """Pack a matrix into panels of 4-bit codes.

    A tiered one has its ranks there, for `in_tiers`.
    """
    assert c._positions is not None and c._values is not None and c._codes is not None
    rows, columns = matrix_shape(c._shape)
    plain, codes = (field[:columns].astype(jnp.uint8) for field in decoding.fields(c, 0, rows))
    by_code = jnp.arange(16, dtype=jnp.uint32)
    if c.layout == "tiered":
        by_code = ((c._codes[:, None] >> (4 * by_code[None, :8])) & 15).reshape(-1)
        codes = jnp.argsort(by_code).astype(jnp.uint8)[codes]
    exponents = jnp.where(by_code == 0, 0, by_code + c._base.astype(jnp.uint32)) << 7
    table = jnp.stack([exponents & 255, exponents >> 8]).astype(jnp.uint8)

    row, column = jnp.divmod(c._positions.astype(jnp.uint32), columns)
    listed = row < rows
    k, n = (column, row) if contracts_columns(c) else (row, column)
    if contracts_columns(c):
        plain = plain.T
        codes = codes.T
    outputs, inputs = plain.shape
    plain = pad_axis(plain, RUN)
    codes = pad_axis(codes, RUN)
    width = 2 * lanes
    places = jnp.where(listed, (n // width * plain.shape[1] + k) * width + n % width, _UNUSED)
    positions, values = lax.sort_key_val(places, c._values)
    planes = tuple(
        packing.pack(*field, DecoderKind.FIXED, lanes) for field in ((plain, 8), (codes, 4))
    )
    weight = Weight(planes, table=table, positions=positions, values=values)
    return LosslessPanels(weight, inputs, outputs, lanes)


def in_tiers(w: LosslessPanels, stored: Compressed) -> LosslessPanels:
    """Recode `w`, or a stack of such, in as few bits as `stored`. That size depends on the data."""
    assert stored._stream is not None
    plain, ranks = w.weight.planes
    batch = ranks.shape[:-3]
    panels = ranks.shape[-2]
    size = 4 * ranks.shape[-1]
    each = (np.asarray(_as_bytes(one, w.lanes)) for one in ranks.reshape(-1, *ranks.shape[-3:]))
    streams, starts = zip(*map(tiers.encode, each), strict=True)
    # The usual length follows from the stored one, so that layers padded alike stay alike.
    added_weights = 2 * panels * size - w.inputs * w.outputs
    padding = added_weights // 4 + panels * tiers.TIERS * tiers.UNIT_BYTES
    length = max(4 * stored._stream.shape[-1] + padding, *map(len, streams))
    if length >= panels * size:
        return w
    stream = np.stack([np.pad(each, (0, length - len(each))) for each in streams])
    coded = stream.reshape(*batch, -1), np.reshape(starts, (*batch, panels, -1))
    stream, starts = jax.device_put(coded, plain.device if plain.committed else None)
    return dataclasses.replace(w, weight=w.weight._replace(planes=(plain, stream), starts=starts))


@functools.partial(jax.jit, static_argnums=1)
def _as_bytes(nibbles: jax.Array, lanes: int) -> jax.Array:
    words = packing.from_streams(nibbles, 4, lanes).reshape(nibbles.shape[1], -1, 1, 8 * lanes)
    return jnp.concatenate([words & 15, words >> 4], 2).reshape(len(words), -1)
