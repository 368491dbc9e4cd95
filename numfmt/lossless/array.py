"""`Compressed`: a bf16 tensor in a lossless layout, as a pytree.

The tensor is seen as `[rows, columns]`, with its last axis as the columns. Each value keeps its
sign and mantissa in a byte, and its exponent becomes a 4-bit code: `base + code` for codes 1 to 15,
and a zero for code 0. A value that no code fits is stored as +0, and exactly in the side list.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.printing import has_shapes
from numfmt.quant.leaves import check_dtype, check_shape
from numfmt.quant.operators import Operand
from numfmt.quant.qarray import decoded_array, leaf_bytes, size_text, static
from numfmt.quant.serialization import serializable
from pallas_kernels.lossless.runs import RUN

Layout = Literal["fixed", "tiered", "raw"]
UNUSED = np.iinfo(np.int32).max  # the position of a side list's padding
_GROWABLE = "_stream", "_positions", "_values"


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Compressed(Operand):
    """Make one with `compress`. `layout` is `"raw"` where coding would have saved nothing.

    It has `shape`, `dtype`, `T`, `bits_per_weight` and `@`, as a `QArray` does.
    """

    _base: jax.Array
    # raw: uint16 `[rows, columns]`. Otherwise signs and mantissas, uint32 `[columns / 4, rows]`.
    _plain: jax.Array
    # fixed: the codes, uint32 `[columns / 8, rows]`. tiered: two words of codes, by rank.
    _codes: jax.Array | None
    # tiered: a row is cut into lanes that decode independently. These are their lengths in steps,
    # uint16 `[rows, lanes]`, and their runs, one after another.
    _lengths: jax.Array | None
    _stream: jax.Array | None
    # The side list: increasing int32 positions in the flat tensor, and uint16 patterns.
    _positions: jax.Array | None
    _values: jax.Array | None
    layout: Layout = static()
    _shape: tuple[int, ...] = static()
    _transposed: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._base.shape, *(self._shape[::-1] if self._transposed else self._shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.bfloat16)

    @property
    def nbytes(self) -> int:
        """Every index, table and pad included."""
        return leaf_bytes(self)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.size if self.size else 0.0

    @property
    def capacity(self) -> int:
        """The length of the side list."""
        return 0 if self._positions is None else self._positions.shape[-1]

    @property
    def T(self) -> "Compressed":
        if self._base.shape:
            raise ValueError("transpose the tensors of a stack before stacking them")
        return dataclasses.replace(self, _transposed=len(self._shape) > 1 and not self._transposed)

    @property
    def mT(self) -> "Compressed":
        if len(self._shape) != 2:
            raise ValueError(f"mT needs a matrix or a stack of them, not {self}")
        return dataclasses.replace(self, _transposed=not self._transposed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles from 0.2.0 have another name for one field."""
        vars(self).update({"_transposed" if k == "_turned" else k: v for k, v in state.items()})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        from numfmt.lossless.decoding import decompress

        return decoded_array(decompress, self, dtype, copy)

    def __repr__(self) -> str:
        if not has_shapes(self):
            return f"Compressed({self.layout}, shape={self._shape})"
        return f"Compressed({self.layout}, shape={self.shape}, {size_text(self)})"


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def lanes_and_runs(columns: int) -> tuple[int, int]:
    """A row's lanes, and the runs in each. A lane is long enough for its index to cost little."""
    runs = -(-columns // RUN)
    divisors = (count for count in range(96, 31, -1) if runs % count == 0)
    each = runs if runs <= 96 else next(divisors, 64)
    return -(-runs // each), each


def stack(tensors: Sequence[Compressed]) -> Compressed:
    """Stack tensors of one shape and layout along a new first axis, for `scan` or `vmap`.

    Returns:
      One `Compressed`, with its side lists padded alike.

    Raises:
      ValueError: if shapes or layouts differ.
    """
    if len({jax.tree.structure(each) for each in tensors}) != 1:
        raise ValueError(f"only tensors of one shape and layout stack, not {list(tensors)}")
    for each in tensors:
        check_leaves(each)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *padded_alike(tensors))


def padded_alike(tensors: Sequence[Compressed]) -> list[Compressed]:
    """The same tensors, with leaves of equal lengths."""

    def longest(name: str, _: int) -> int:
        return max(getattr(each, name).shape[-1] for each in tensors)

    return [padded(each, longest) for each in tensors]


def padded(c: Compressed, length: Callable[[str, int], int]) -> Compressed:
    """With each list lengthened to `length(its name, its length)`."""
    lists: dict[str, Any] = {}
    for name in _GROWABLE:
        if (leaf := getattr(c, name)) is not None:
            extra = length(name, leaf.shape[-1]) - leaf.shape[-1]
            widths = [(0, 0)] * (leaf.ndim - 1) + [(0, extra)]
            filler = UNUSED if name == "_positions" else 0
            lists[name] = jnp.asarray(np.pad(leaf, widths, constant_values=filler))
    return dataclasses.replace(c, **lists)


def leaf_types(layout: Layout, shape: tuple[int, ...]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of each leaf of a coded layout. Files hold these, so they must stay."""
    rows, columns = matrix_shape(shape)
    lanes, lane_runs = lanes_and_runs(columns)
    width = lanes * lane_runs * RUN
    exponents: dict[str, Any] = {"_codes": ("<u4", (width // 8, rows))}
    if layout == "tiered":
        exponents = {"_codes": ("<u4", (2,)), "_lengths": ("<u2", (rows, lanes))}
        exponents["_stream"] = "<u4", (-1,)
    side = {"_positions": ("<i4", (-1,)), "_values": ("<u2", (-1,))}
    return {"_base": ("<i4", ()), "_plain": ("<u4", (width // 4, rows)), **exponents, **side}


def check_leaves(c: Compressed) -> None:
    """Refuse a tensor whose leaves were cast, cut or reshaped since `compress` made them."""
    owner = f"this {c.layout} lossless tensor"
    types = leaf_types(c.layout, c._shape) if c.layout != "raw" else _raw_types(c._shape)
    for name, (dtype, _) in types.items():
        check_dtype(owner, name, getattr(c, name), dtype)
    for name, (_, shape) in types.items():
        leaf = getattr(c, name)
        if name in _GROWABLE:
            shape = leaf.shape[-1:] if name == "_stream" else (c.capacity,)
        check_shape(owner, name, leaf, (*c._base.shape, *shape))


def _raw_types(shape: tuple[int, ...]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {"_base": ("<i4", ()), "_plain": ("<u2", matrix_shape(shape))}
