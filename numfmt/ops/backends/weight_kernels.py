"""The `Kernel` objects of `pallas_kernels/weight_only`: quantized, lossless, and for experts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, get_args

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import decode, round_to
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import BF16
from numfmt.lossless import Compressed, compress, decompress
from numfmt.ops.backends.xla import XLA
from numfmt.ops.choice import Shape
from numfmt.ops.gpu.kernel import CardProduct, Form, Kernel, Workload, dense_product, random_matrix
from numfmt.ops.layouts import lossless_tiles, terms, tiles
from numfmt.ops.layouts.lossless_tiles import LosslessTiles
from numfmt.ops.layouts.tiles import Tiles
from numfmt.ops.layouts.unpacked import Unpacked, from_bf16, from_qarray, interchanged
from numfmt.quant import QArray, dequantize, quantize
from pallas_kernels import architectures
from pallas_kernels.weight_only import lossless_layout
from pallas_kernels.weight_only.config import BLOCK_ROWS, TILE_INPUTS, TILE_OUTPUTS, Config
from pallas_kernels.weight_only.layout import FLOAT_KINDS, Kind
from pallas_kernels.weight_only.plan import steps_in_a_part

_INPUTS, _OUTPUTS = 1480, 200  # more steps than a pipeline has stages, and no whole tiles
_OWNERS = np.array([1, -1, 0], np.int32)  # of three tiles of rows, of which one is empty


@dataclasses.dataclass(frozen=True)
class Quantized(Kernel):
    """bf16 rows by one quantized matrix. With `portable`, Hopper takes the other GPUs' body too."""

    kind: str
    portable: bool = False

    tolerance = 2.0**-5  # INT4's weights are rounded to bf16, as are all in XLA's form
    # The up projection of a 70B Llama, and the down and output projections of an 8B.
    workloads: ClassVar[tuple[Workload, ...]] = (
        Workload(8192, 28672, (1, 16, 64), calls=16),
        Workload(14336, 4096, (1, 16, 64), calls=16),
        Workload(4096, 4096, (1, 16, 64), calls=16),
        Workload(4096, 4096, (256, 2048), calls=2),
    )

    @property
    def name(self) -> str:
        return self.kind + "_mma" * self.portable

    def default(self, shape: Shape, architecture: int) -> Config:
        """For few rows, split the inputs until every SM has a block or two."""
        rows, inputs, outputs = shape
        mma = self.portable or architecture != architectures.HOPPER
        if rows >= (BLOCK_ROWS // 2 if mma else BLOCK_ROWS):
            return Config(tiles=2, mma=True) if mma else Config(warpgroups=2, tiles=2)
        blocks = -(-outputs // TILE_OUTPUTS)
        steps = -(-inputs // TILE_INPUTS)
        # An mma is synchronous, so only another block can hide it. Fewer stages leave it room.
        wanted = architectures.multiprocessors() * (2 if mma else 1)
        split = max(1, min(-(-wanted // blocks), steps // 2))
        return Config(stages=3 if mma else 4, split=split, mma=mma)

    def candidates(self, shape: Shape, architecture: int) -> list[Config]:
        """Try tiled forms where there are blocks to spare, or else finer splits."""
        rows, inputs, outputs = shape
        plain = self.default(shape, architecture)
        changed = functools.partial(dataclasses.replace, plain)
        if rows >= BLOCK_ROWS:
            return list(dict.fromkeys([plain, changed(tiles=1), Config(tiles=2, mma=True)]))
        if outputs // TILE_OUTPUTS < 2 * architectures.multiprocessors():
            others = [changed(split=n) for n in (2, 4, 8) if 2 * n * TILE_INPUTS <= inputs]
        elif plain.mma:
            others = [changed(tiles=2), changed(stages=2), changed(stages=4)]
        else:
            others = [Config(2), Config(tiles=2), Config(2, tiles=2), Config(2, split=2, tiles=4)]
        looked_up = [changed(lookup=True)] * (self.kind in FLOAT_KINDS)
        return list(dict.fromkeys([plain, changed(stages=3, mma=True), *others, *looked_up]))

    def checked_shapes(self) -> Sequence[Shape]:
        return (3, _INPUTS, _OUTPUTS), (150, _INPUTS, _OUTPUTS)

    def operands(self, shape: Shape, key: jax.Array) -> tuple[jax.Array, Any]:
        rows, inputs, outputs = shape
        x_key, w_key = jax.random.split(key)
        return random_matrix(x_key, rows, inputs), self._stored(
            random_matrix(w_key, outputs, inputs)
        )

    def dense(self, w: Any) -> jax.Array:
        """Decode the `[K, N]` weight that `operands` drew."""
        return dequantize(w)

    def laid_out(self, w: Any, config: Config | None) -> Any:
        unpacked = _unpacked(w)
        return XLA.lay_out(unpacked, False) if config is None else tiles.of(unpacked, config.lookup)

    def run(self, x: jax.Array, w: Any, config: Config | None, interpret: bool) -> jax.Array:
        if config is None:
            return XLA.multiply(x, w, interpret)  # The interpreter's device is a CPU.
        family = tiles if isinstance(w, Tiles) else lossless_tiles
        return family.kernel_product(x, w, config, interpret)

    def reference(self, x: jax.Array, w: Any) -> Any:
        return dense_product(x, self.dense(w))

    def predicted(self, x: jax.Array, w: Any, config: Config, product: CardProduct) -> jax.Array:
        unpacked = interchanged(w, w.outputs)
        return _in_parts(x, _as_decoded(unpacked), unpacked.column_scale, config, product)

    def twin(self, config: Config, interpret: bool) -> Form | None:
        return functools.partial(_untiled_and_unpaired, config=config, interpret=interpret)

    def proof(self, interpret: bool) -> Callable[[], jax.Array] | None:
        has_two_decoders = self.kind in FLOAT_KINDS
        return (
            functools.partial(_decoders_agree, self.kind, interpret) if has_two_decoders else None
        )

    def _stored(self, rows: jax.Array) -> Any:
        return quantize(rows, self.kind, implementation="xla").T


@dataclasses.dataclass(frozen=True)
class Lossless(Quantized):
    """bf16 rows by a matrix in the `fixed` layout, or in plain `bf16`."""

    tolerance = 2.0**-6
    workloads = Workload(5120, 25600, (1, 16), calls=16), Workload(4096, 4096, (1, 16), calls=16)

    def candidates(self, shape: Shape, architecture: int) -> list[Config]:
        return super().candidates(shape, architecture)[:3]

    def dense(self, w: Any) -> jax.Array:
        return decompress(w) if isinstance(w, Compressed) else w

    def laid_out(self, w: Any, config: Config | None) -> Any:
        source = w if isinstance(w, Compressed) else from_bf16(w.T.view(jnp.uint16))
        return XLA.lay_out(source, False) if config is None else lossless_tiles.of(source)

    def predicted(self, x: jax.Array, w: Any, config: Config, product: CardProduct) -> jax.Array:
        unpacked = interchanged(w, w.outputs)
        x, values = map(lossless_layout.reordered, (x, unpacked.values()))
        return _in_parts(x, values, unpacked.column_scale, config, product)

    def twin(self, config: Config, interpret: bool) -> Form | None:
        return functools.partial(_fed_plain_bf16, config=config, interpret=interpret)

    def _stored(self, rows: jax.Array) -> Any:
        return compress(rows, "fixed").T if self.kind == "fixed" else rows.T


@dataclasses.dataclass(frozen=True)
class Experts(Quantized):
    """Tiles of rows, each by its own matrix of a stack, in one launch."""

    @property
    def name(self) -> str:
        return f"{self.kind}_experts"

    def checked_shapes(self) -> Sequence[Shape]:
        return ((16, _INPUTS, _OUTPUTS),)

    def operands(self, shape: Shape, key: jax.Array) -> tuple[jax.Array, list[QArray]]:
        drawn = [Quantized.operands(self, shape, each) for each in jax.random.split(key, 3)]
        return jnp.stack([x for x, _ in drawn]), [w for _, w in drawn[:2]]

    def laid_out(self, w: list[QArray], config: Config | None) -> Tiles:
        each = (Quantized.laid_out(self, matrix, config) for matrix in w)
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)

    def run(self, x: jax.Array, w: Tiles, config: Config | None, interpret: bool) -> jax.Array:
        assert config is not None
        return tiles.grouped_product(x, jnp.asarray(_OWNERS), w, config, interpret)

    def reference(self, x: jax.Array, w: list[QArray]) -> Any:
        each = zip(x, _OWNERS, strict=True)
        return np.stack([Quantized.reference(self, rows, w[i]) * (i >= 0) for rows, i in each])

    def predicted(self, x: jax.Array, w: Tiles, config: Config, product: CardProduct) -> jax.Array:
        def of_tile(rows: jax.Array, owner: int) -> jax.Array:
            own = jax.tree.map(lambda leaf: leaf[owner], w)
            return jnp.where(owner < 0, 0, Quantized.predicted(self, rows, own, config, product))

        return jnp.stack([*map(of_tile, x, _OWNERS)])


_KINDS = get_args(Kind)
TUNED: tuple[Quantized, ...] = (*map(Quantized, _KINDS), Lossless("fixed"))
UNTUNED: tuple[Quantized, ...] = (Lossless("bf16"), *map(Experts, _KINDS))


def _unpacked(w: QArray) -> Unpacked:
    return interchanged(from_qarray(w.T), w.shape[1])


def _as_decoded(w: Unpacked) -> jax.Array:
    """Return the `[N, K]` weights that reach the tensor cores. Each factor is a bf16 first."""

    def spread(by_block: jax.Array) -> jax.Array:
        return by_block.repeat(w.block, 1)[:, : w.codes.shape[1]]

    elements = round_to(decode(w.codes, w.scheme.element), BF16)
    if w.zero is not None:
        elements -= spread(w.zero.astype(jnp.float32))
    if w.scale is None:
        return elements
    return round_to(elements * spread(round_to(terms.decoded(w.scale, w.scheme), BF16)), BF16)


def _in_parts(
    x: jax.Array, weights: jax.Array, scale: jax.Array, config: Config, product: CardProduct
) -> jax.Array:
    """Sum each part of a split in one accumulator, scale it, and add the parts in order."""
    x, weights = (pad_axis(each.astype(jnp.bfloat16), TILE_INPUTS) for each in (x, weights))
    inputs = x.shape[1]
    length = TILE_INPUTS * steps_in_a_part(inputs // TILE_INPUTS, config)
    parts = (slice(start, start + length) for start in range(0, inputs, length))
    sums = (product(x[:, part], weights[:, part].T) * scale[None] for part in parts)
    return functools.reduce(jnp.add, sums).astype(jnp.bfloat16)


def _untiled_and_unpaired(x: jax.Array, w: Tiles, config: Config, interpret: bool) -> jax.Array:
    """Give each half of the outputs a launch of its own, one group a block, at the same split."""
    halves = zip(jnp.split(w.data, 2, 1), jnp.split(w.column_scale, 2), strict=True)
    parts = [Tiles(data, scale, w.layout, w.inputs, len(scale)) for data, scale in halves]
    plain = Config(split=config.split, mma=config.mma)
    return jnp.hstack([tiles.kernel_product(x, part, plain, interpret) for part in parts])


def _fed_plain_bf16(x: jax.Array, w: LosslessTiles, config: Config, interpret: bool) -> jax.Array:
    plain = lossless_tiles.of(interchanged(w, w.outputs))
    return lossless_tiles.kernel_product(x, plain, config, interpret)


def _decoders_agree(kind: Any, interpret: bool) -> jax.Array:
    from pallas_kernels.weight_only import proof

    needs_mma = architectures.needs_mma(interpret)
    bodies = (False, True) if kind == "fp8" and not needs_mma else (needs_mma,)
    return jnp.stack([proof.decoders_agree(kind, interpret, mma) for mma in bodies]).all()
