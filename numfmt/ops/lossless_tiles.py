"""A lossless matrix laid out for the Hopper kernels."""

import dataclasses

import jax
import jax.numpy as jnp

from numfmt.lossless import Compressed, decoding
from numfmt.ops import xla
from numfmt.ops.launch import per_device
from numfmt.quant.qarray import static
from pallas_kernels.lossless import layout as packing
from pallas_kernels.lossless.layout import Lists, LosslessLayout
from pallas_kernels.weight_only.config import TILE_OUTPUTS, Config


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LosslessTiles:
    """One `[K, N]` matrix."""

    data: jax.Array
    lists: Lists | None
    layout: LosslessLayout = static()
    inputs: int = static()
    outputs: int = static()


def kind_of(w: Compressed | LosslessTiles) -> str | None:
    """Which kernel reads `w`, if any does."""
    if isinstance(w, LosslessTiles):
        return w.layout.kind
    return {"raw": "bf16"}.get(w.layout, w.layout) if w._turned and w.ndim == 2 else None


def of(w: Compressed | LosslessTiles) -> LosslessTiles:
    if isinstance(w, LosslessTiles):
        return w
    outputs, inputs = w._shape
    if w.layout == "raw":
        return LosslessTiles(
            packing.pack_bf16(w._plain), None, LosslessLayout("bf16"), inputs, outputs
        )
    plain, codes = (field[:inputs].T for field in decoding.fields(w, 0, outputs))
    side = w._base, w._positions, w._values
    if w._stream is None:
        data, lists = packing.pack_fixed(plain, codes, *side)
    else:
        windows = [
            bits.T.reshape(outputs, -1)[:, : -(-inputs // 16)]
            for bits in decoding.windows(w, 0, outputs)
        ]
        data, lists = packing.pack_tiered(plain, windows, w._codes, len(w._stream), *side)
    return LosslessTiles(data, lists, LosslessLayout(w.layout), inputs, outputs)


def kernel_product(x: jax.Array, w: LosslessTiles, config: Config, interpret: bool) -> jax.Array:
    from pallas_kernels.weight_only import kernel  # Pallas takes a second to import

    def run(x: jax.Array, w: LosslessTiles) -> jax.Array:
        ones = jnp.ones(w.data.shape[1] * TILE_OUTPUTS, jnp.float32)
        return kernel.matmul(x, w.data, ones, w.layout, config, interpret, w.lists)

    return per_device(run, x, w)[:, : w.outputs]


def xla_product(x: jax.Array, w: LosslessTiles) -> jax.Array:
    """The kernels' twin: decode the whole matrix, then multiply."""
    patterns = packing.unpack(w.layout, w.data, w.lists)[: w.outputs, : w.inputs]
    return xla.dense_product(x, (patterns << 16).view(jnp.float32).T)
