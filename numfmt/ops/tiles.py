"""The weight layout of the Hopper kernel, and the way to and from it."""

import dataclasses

import jax
import jax.numpy as jnp

from numfmt.formats import decode
from numfmt.formats.decoding import codes_of
from numfmt.formats.registry import E2M1, E4M3
from numfmt.ops import words, xla
from numfmt.ops.launch import per_device
from numfmt.ops.words import Words
from numfmt.quant import Scheme
from numfmt.quant.qarray import static
from pallas_kernels.weight_only import nvfp4
from pallas_kernels.weight_only.config import Config


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tiles:
    """One `[K, N]` NVFP4 matrix."""

    data: jax.Array
    tensor_scale: jax.Array
    inputs: int = static()
    outputs: int = static()


def supports(scheme: Scheme) -> bool:
    blocked = isinstance(scheme.block, int) and scheme.block % nvfp4.BLOCK == 0
    return blocked and scheme.element == E2M1 and scheme.scale_format == E4M3 and scheme.two_level


def from_words(w: Words, inputs: int) -> Tiles:
    assert w.scale is not None
    codes = (words.all_codes(w)[:inputs] >> 28).astype(jnp.uint8).T
    scales = w.scale.repeat(-(-w.block // nvfp4.BLOCK), 0)[: -(-inputs // nvfp4.BLOCK)].T
    data = nvfp4.pack(codes, scales.view(jnp.float8_e4m3fn))
    return Tiles(data, w.column_scale[0], inputs, len(codes))


def xla_product(x: jax.Array, w: Tiles) -> jax.Array:
    """The kernel's twin, also used for many rows: decode the whole matrix, then multiply."""
    codes, scales = nvfp4.unpack(w.data, w.outputs, w.inputs)
    steps = decode(codes_of(scales, E4M3), E4M3).repeat(nvfp4.BLOCK, 1)[:, : w.inputs]
    return xla.dense_product(x, (decode(codes, E2M1) * steps).T) * w.tensor_scale


def kernel_product(x: jax.Array, w: Tiles, config: Config, interpret: bool) -> jax.Array:
    from pallas_kernels.weight_only import kernel  # Pallas takes a second to import

    y = per_device(kernel.matmul, x, w.data, w.tensor_scale, config=config, interpret=interpret)
    return y[:, : w.outputs]
