"""`Compressed`: a bf16 tensor in a lossless layout, as a pytree.

The tensor is seen as `[rows, columns]`, with its last axis as the columns. Each value keeps its
sign and mantissa in a byte, and its exponent becomes a 4-bit code: `base + code` for codes 1 to 15,
and a zero for code 0. A value that no code fits is stored as +0, and exactly in the side list.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.printing import has_shapes
from numfmt.lossless.decoding import check_leaves, decoded
from numfmt.lossless.layouts import GROWABLE, UNUSED, Layout
from numfmt.quant.qarray import PackedArray, decoded_array, static
from numfmt.quant.serialization import serializable


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Compressed(PackedArray):
    """A bf16 tensor in a lossless layout. Make one with `compress`.

    It has `shape`, `dtype`, `T`, `bits_per_weight` and `@`, as a `QArray` does. Its `layout` is
    `"raw"` where coding would have saved nothing.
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
    _transposed: bool = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._base.shape, *(self._shape[::-1] if self._transposed else self._shape))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.bfloat16)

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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return decoded_array(decompress, self, dtype, copy)

    def __repr__(self) -> str:
        if not has_shapes(self):
            return f"Compressed({self.layout}, shape={self._shape})"
        return f"Compressed({self.layout}, shape={self.shape}, {self._size_text})"


def decompress(c: Compressed) -> jax.Array:
    """Return the bf16 array that was compressed, bit for bit. This works under `jit`.

    Args:
      c: a tensor from `compress` or `stack`.

    Returns:
      A bfloat16 array of `c.shape`.

    Raises:
      TypeError: unless `c` is a `Compressed` whose leaves have their stored types.

    Examples:
      >>> import numfmt as nf
      >>> decompress(nf.lossless.compress(jnp.array([1.5, -0.0], jnp.bfloat16))).tolist()
      [1.5, -0.0]
    """
    if not isinstance(c, Compressed):
        raise TypeError(f"decompress takes the result of compress, not {type(c).__name__}")
    return decoded(c)


def stack(tensors: Sequence[Compressed]) -> Compressed:
    """Stack tensors of one shape and layout along a new first axis, for `scan` or `vmap`.

    Args:
      tensors: results of `compress`.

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
    """Pad the lists of these tensors to equal lengths."""

    def longest(name: str, _: int) -> int:
        return max(getattr(each, name).shape[-1] for each in tensors)

    return [padded(each, longest) for each in tensors]


def padded(c: Compressed, length: Callable[[str, int], int]) -> Compressed:
    """Lengthen each list of `c` to `length(its name, its present length)`."""
    lists: dict[str, Any] = {}
    for name in GROWABLE:
        leaf = getattr(c, name)
        if leaf is not None:
            extra = length(name, leaf.shape[-1]) - leaf.shape[-1]
            widths = [(0, 0)] * (leaf.ndim - 1) + [(0, extra)]
            filler = UNUSED if name == "_positions" else 0
            lists[name] = jnp.asarray(np.pad(leaf, widths, constant_values=filler))
    return dataclasses.replace(c, **lists)


def contracts_columns(w: Compressed) -> bool:
    """Say whether `x @ w` sums along the stored columns, and not along the stored rows."""
    return w._transposed or len(w._shape) == 1
