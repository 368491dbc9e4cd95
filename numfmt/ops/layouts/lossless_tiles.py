"""A lossless matrix laid out for the GPU kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.lossless import Compressed, decoding
from numfmt.native.launch import per_device
from numfmt.ops.layouts.unpacked import LOSSLESS, Unpacked, from_bf16
from numfmt.quant.qarray import static
from pallas_kernels.weight_only import lossless_layout as packing
from pallas_kernels.weight_only.config import TILE_OUTPUTS, Config
from pallas_kernels.weight_only.lossless_layout import LosslessLayout

_BF16 = LosslessLayout("bf16")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LosslessTiles:
    """One `[K, N]` matrix."""

    data: jax.Array
    patches: jax.Array | None
    layout: LosslessLayout = static()
    inputs: int = static()
    outputs: int = static()

    scheme = LOSSLESS

    @property
    def granule(self) -> int:
        return self.outputs

    def unpacked(self, start: jax.Array | int, width: int) -> Unpacked:
        return from_bf16(
            packing.unpack(self.layout, self.data, self.patches)[:width, : self.inputs]
        )


def kind_of(w: Any) -> str | None:
    """Name the kernel that reads `w`, if it is lossless and any does.

    Other layouts reach it decoded.
    """
    if isinstance(w, LosslessTiles):
        return w.layout.kind
    if isinstance(w, Compressed):
        is_matrix = w._transposed and w.ndim == 2
        return {"raw": "bf16", "fixed": "fixed"}.get(w.layout) if is_matrix else None
    return "bf16" if w.scheme == LOSSLESS else None


def of(w: Compressed | Unpacked) -> LosslessTiles:
    """Pack a `fixed` or a plain bf16 matrix into tiles."""
    if isinstance(w, Unpacked):
        return LosslessTiles(packing.pack_bf16(w.codes), None, _BF16, *w.codes.shape[::-1])
    outputs, inputs = w._shape
    if w.layout == "raw":
        return of(from_bf16(w._plain))
    plain, codes = (field[:inputs].T for field in decoding.fields(w, 0, outputs))
    data, patches = packing.pack_fixed(plain, codes, w._base, w._positions, w._values)
    return LosslessTiles(data, patches, LosslessLayout("fixed"), inputs, outputs)


def kernel_product(x: jax.Array, w: LosslessTiles, config: Config, interpret: bool) -> jax.Array:
    """Multiply bf16 `[rows, K]` by one matrix, on the kernel."""
    from pallas_kernels.weight_only import kernel  # Pallas takes a second to import

    def run(x: jax.Array, w: LosslessTiles) -> jax.Array:
        ones = jnp.ones(w.data.shape[1] * TILE_OUTPUTS, jnp.float32)
        return kernel.matmul(x, w.data, ones, w.layout, config, interpret, w.patches)

    return per_device(run, x, w)[:, : w.outputs]
