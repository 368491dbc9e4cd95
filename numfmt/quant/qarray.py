"""`QArray`: packed codes and their scales, as a pytree."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats.decoding import decode
from numfmt.formats.hadamard import check_block
from numfmt.formats.printing import has_shapes
from numfmt.quant.blocks import scale_shape
from numfmt.quant.checks import checked_codes, checked_permutation, checked_scale
from numfmt.quant.decoding import decoded, stored_scale, stored_terms, unnested
from numfmt.quant.indexing import indexed
from numfmt.quant.leaves import check_leaves
from numfmt.quant.operators import Operand
from numfmt.quant.scale_codes import has_own_dtype
from numfmt.quant.scheme import Scheme, SchemeLike, get_scheme, without_rule
from numfmt.quant.serialization import serializable
from numfmt.quant.shaping import reshaped
from numfmt.quant.storage import (
    check_one_axis,
    from_stored,
    shortest_order,
    stored_codes,
    stored_zero_codes,
    to_stored,
    with_codes,
)

if TYPE_CHECKING:
    from numfmt.quant.updating import Indexer


def static(**options: Any) -> Any:
    """Declare a dataclass field that is part of a pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **options)


def decoded_array(
    decode: Callable[[Any], jax.Array], tensor: object, dtype: Any, copy: bool | None
) -> np.ndarray:
    """Implement NumPy's `__array__` for a tensor that has no values to share."""
    if copy is False:
        raise ValueError(f"the values of {tensor} must be decoded, so copy=False cannot hold")
    return np.array(decode(tensor), dtype, copy=copy)


def leaf_bytes(tree: object) -> int:
    """Count the bytes in a pytree's arrays, which may be abstract."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class PackedArray(Operand):
    """The sizes that `QArray` and `Compressed` both derive from their shapes and leaves."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in all leaves: codes, scales, zero points, indexes and padding."""
        return leaf_bytes(self)

    @property
    def bits_per_weight(self) -> float:
        """The bits that a value takes on average, counting all of `nbytes`."""
        return 8 * self.nbytes / self.size if self.size else 0.0

    @property
    def _size_text(self) -> str:
        return f"{self.nbytes:,} bytes, {self.bits_per_weight:.2f} bits a weight"


CHANNEL_SCALE_DTYPE = jnp.bfloat16
_LEAVES = "data", "_scale", "_zero_point", "tensor_scale", "permutation"


@dataclasses.dataclass(frozen=True)
class _Structure:
    """The static part of a `QArray`. The scale rule is compared only if it is fixed."""

    storage: Scheme
    scheme: Scheme = dataclasses.field(compare=False, repr=False)
    geometry: tuple[tuple[int, ...], tuple[int, int], bool, tuple[int, ...]]
    rotation: int
    # The leaves that only some tensors have. Trees that were saved without them have no such keys.
    extras: tuple[str, ...]
    fixed_rule: bool = False


@serializable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray(PackedArray):
    """A quantized tensor. Make one with `quantize` or `QArray.from_codes`.

    The leaves always hold the quantized axis last, and a static order says how the last few axes
    appear. So transposing copies nothing, and leading axes can be stacked, scanned or vmapped.

    Indexing, `reshape`, `stack` and `concatenate` move codes and scales, and round nothing. They
    raise `ValueError` where that would split a block. `q.at[index].set(values)` replaces whole
    blocks, and `x @ q` is `matmul(x, q)`.

    Attributes:
      data: the packed codes.
      tensor_scale: one float32 for each tensor in a stack, or None.
      permutation: position `i` of the stored axis holds index `permutation[i]`, or None.
      rotation: the codes hold `hadamard(values, rotation)` along the quantized axis; 1 for none.
      channel_scale: bf16, one for each index of the quantized axis, or None. It multiplies the
        decoded values, so `matmul` applies it to the activations.
      scheme: how to read all this. Its name is no part of the pytree's type. Nor is its scale rule,
        except after `with_fixed_rule`.

    Examples:
      >>> import numfmt as nf
      >>> nf.quantize(jnp.ones((4, 64)), "mxfp4").T
      QArray(mxfp4, shape=(64, 4), axis=-2, 136 bytes, 4.25 bits a weight)
    """

    data: jax.Array
    _scale: Any  # an array, None, or for nested scales a QArray
    _zero_point: jax.Array | None
    tensor_scale: jax.Array | None
    permutation: jax.Array | None
    scheme: Scheme
    # For each of the last axes, the stored one, counted from the end.
    _order: tuple[int, ...]
    # How many codes, and zero points, would still fit in a row's last byte.
    _spare: tuple[int, int]
    _scalar: bool = False
    # The lengths of several adjacent axes that the quantized one appears as, such as heads and dim.
    _span: tuple[int, ...] = ()
    _offset: Any = None  # like the scale
    rotation: int = 1
    channel_scale: jax.Array | None = None
    _fixed_rule: bool = False

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Structure]:
        extras: tuple[str, ...] = ()
        if self.scheme.offsets:
            extras += ("_offset",)
        if self.channel_scale is not None:
            extras += ("channel_scale",)
        names = (*_LEAVES, *extras)
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        geometry = self._order, self._spare, self._scalar, self._span
        fixed = self._fixed_rule
        storage = self.scheme if fixed else without_rule(self.scheme)
        return leaves, _Structure(storage, self.scheme, geometry, self.rotation, extras, fixed)

    @classmethod
    def tree_unflatten(cls, structure: _Structure, leaves: Iterable[Any]) -> "QArray":
        data, scale, zero_point, tensor_scale, permutation, *extras = leaves
        return cls(
            data,
            scale,
            zero_point,
            tensor_scale,
            permutation,
            structure.scheme,
            *structure.geometry,
            rotation=structure.rotation,
            _fixed_rule=structure.fixed_rule,
            **dict(zip(structure.extras, extras, strict=True)),
        )

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scale: ArrayLike | None,
        scheme: SchemeLike,
        axis: int = -1,
        *,
        zero_point: ArrayLike | None = None,
        tensor_scale: ArrayLike | None = None,
        permutation: ArrayLike | None = None,
    ) -> "QArray":
        """Wrap existing codes and scales; nothing is rounded.

        Args:
          codes: unpacked, as integers or in the element's own dtype.
          scale: one a block, with the rank of `codes`. An 8-bit scale may be given as its bytes.
            A 16- or 32-bit float keeps its type. In a format that has no dtype, give codes as
            integers, or else values that the format holds exactly.
          scheme: a `Scheme` or its name.
          axis: the axis along which blocks run.
          zero_point: integers shaped like `scale`, for an asymmetric scheme.
          tensor_scale: a number, for a two-level scheme; 1 unless given.
          permutation: position `i` along `axis` of `codes` holds index `permutation[i]`.

        Returns:
          A tensor with the shape of `codes`.

        Raises:
          ValueError: if a part is missing, has the wrong shape, or does not fit its format.

        Examples:
          >>> q = QArray.from_codes(jnp.array([[1, -2]]), jnp.array([[0.5]]), "int8")
          >>> np.asarray(q).tolist()
          [[0.5, -1.0]]
        """
        scheme = get_scheme(scheme)
        if scheme.offsets or scheme.nested:
            raise ValueError(
                f"from_codes takes no offsets or nested scales, which {scheme.name} has"
            )
        codes = checked_codes(codes, scheme.element, "codes")
        stored, order = to_stored(codes, axis)
        blocks = list(scale_shape(scheme.block, stored.shape))
        blocks.insert(axis % stored.ndim, blocks.pop())

        scheme_name = scheme.name

        def per_block(name: str, array: jax.Array) -> jax.Array:
            if array.shape != tuple(blocks) and not array.size == math.prod(blocks) == 1:
                raise ValueError(
                    f"{name} has shape {array.shape}, but {scheme_name} codes of shape "
                    f"{codes.shape} with blocks along axis {axis} need {tuple(blocks)}"
                )
            return jnp.moveaxis(array.reshape(blocks), axis, -1)

        if (scale is None) != (scheme.scale_format is None):
            raise ValueError(f"{scheme.name} {'needs a' if scale is None else 'takes no'} scale")
        if (zero_point is None) != scheme.symmetric:
            raise ValueError(
                f"{scheme.name} with symmetric={scheme.symmetric} "
                f"{'takes no' if scheme.symmetric else 'needs a'} zero_point"
            )
        if tensor_scale is not None and (not scheme.two_level or np.size(tensor_scale) != 1):
            raise ValueError(
                "tensor_scale is a single number, for a two-level scheme such as nvfp4"
            )
        if scale is not None:
            scale = per_block("scale", checked_scale(scale, scheme))
            if jnp.issubdtype(scale.dtype, jnp.floating):
                scheme = get_scheme(scheme, scale_format=scale.dtype)
        if zero_point is not None:
            zero_point = checked_codes(zero_point, scheme.element, "zero_point")
            zero_point = per_block("zero_point", zero_point)
        second_level = None
        if scheme.two_level:
            tensor_scale = 1.0 if tensor_scale is None else tensor_scale
            second_level = jnp.asarray(tensor_scale, jnp.float32).reshape(())
        q = assemble(stored, scale, zero_point, second_level, scheme, order)
        if permutation is not None:
            permutation = checked_permutation(permutation, stored.shape[-1])
        return dataclasses.replace(q, permutation=permutation, _scalar=codes.ndim == 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values. It follows from the leaves, so it is right under `vmap`."""
        *leading, length = self.data.shape
        if self._scalar:
            return tuple(leading)
        bits = self.scheme.element.bits
        if bits < 8:
            length = length * 8 // bits - self._spare[0]
        shape: list[int] = []
        for axis in self._axes:
            if axis == -1:
                shape.extend(self._span or [length])
            else:
                shape.append(self.data.shape[axis])
        return tuple(shape)

    @property
    def dtype(self) -> np.dtype:
        """The type that `dequantize` gives by default. The codes are in `scheme.element`."""
        return np.dtype(np.float32)

    @property
    def axis(self) -> int:
        """The axis along which blocks run, or the last of several, counted from the end."""
        return self._axes.index(-1) - len(self._axes)

    @property
    def codes(self) -> jax.Array:
        """The unsigned codes, unpacked, as `from_codes` takes them."""
        return from_stored(self, stored_codes(self)).reshape(self.shape)

    @property
    def scale(self) -> jax.Array | None:
        """The scale of each block, with this tensor's rank.

        It has the dtype of its format, or is decoded to float32 if the format has none.
        """
        return self._shown(self._scale)

    @property
    def offset(self) -> jax.Array | None:
        """The offset of each block, or None if the scheme has none. Nested ones come decoded."""
        return self._shown(self._offset)

    @property
    def zero_point(self) -> jax.Array | None:
        """The integer zero point of each block, or None if the scheme is symmetric."""
        if self._zero_point is None:
            return None
        dtype = jnp.int8 if self.scheme.element.min < 0 else jnp.uint8
        return from_stored(self, decode(stored_zero_codes(self), self.scheme.element)).astype(dtype)

    @property
    def T(self) -> "QArray":
        """The tensor with all its axes reversed. Nothing is copied."""
        return self._transposed(self._axes[::-1])

    @property
    def mT(self) -> "QArray":
        """The tensor with its last two axes swapped. Nothing is copied."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, but the shape is {self.shape}")
        return self._transposed((*self._axes[:-2], self._axes[-1], self._axes[-2]))

    @property
    def at(self) -> "Indexer":
        """The indexer for updates, as in `q.at[index].set(values)`. It follows `jax.Array.at`.

        `set` replaces whole blocks, and all others keep their bits. It takes real numbers, or a
        `QArray` that is stored alike. Its options are `mode` and `unique_indices` as in JAX, and
        `rounding`, `key` and `random_bits` as in `quantize`. `q.at[index].get()` is `q[index]`.

        Examples:
          >>> import numfmt as nf
          >>> q = nf.zeros((2, 3), "mxfp4").at[1].set(jnp.array([0.4, 2.2, -6.0]))
          >>> np.asarray(q).tolist()
          [[0.0, 0.0, 0.0], [0.5, 2.0, -6.0]]
        """
        # An update calls `quantize`, which is built on this class.
        from numfmt.quant.updating import Indexer

        return Indexer(self)

    def with_fixed_rule(self) -> "QArray":
        """Make the scale rule part of this tensor's pytree type. Nothing is copied.

        `at[...].set` quantizes by that rule. `jit` traces a function once for each type, so without
        this it would update tensors that differ only in their rule by the rule of the first.

        Examples:
          >>> import numfmt as nf
          >>> a = nf.quantize(jnp.ones(32), "mxfp4").with_fixed_rule()
          >>> b = nf.quantize(jnp.ones(32), nf.get_scheme("mxfp4", scale="ceil")).with_fixed_rule()
          >>> jax.tree.structure(a) == jax.tree.structure(b)
          False
        """
        return dataclasses.replace(self, _fixed_rule=True)

    def reshape(self, *shape: int | Sequence[int]) -> "QArray":
        """Give the same values another shape, which is spelled as for `jax.Array.reshape`.

        Raises:
          ValueError: if the quantized axis would be joined to another. It may be split.
        """
        is_one_sequence = len(shape) == 1 and np.ndim(shape[0]) > 0
        lengths: Any = shape[0] if is_one_sequence else shape
        return reshaped(self, lengths)

    def __getitem__(self, index: Any) -> "QArray":
        return indexed(self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a QArray with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["QArray"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return decoded_array(decoded, self, dtype, copy)

    def __repr__(self) -> str:
        if not has_shapes(self):
            return f"QArray({self.scheme.name}, data={self.data!r})"
        parts = [self.scheme.name, f"shape={self.shape}", f"axis={self.axis}"]
        if self.rotation > 1:
            parts.append(f"rotation={self.rotation}")
        return f"QArray({', '.join(parts)}, {self._size_text})"

    @property
    def _axes(self) -> tuple[int, ...]:
        """The stored axis that each of the tensor's axes shows, counted from the end."""
        return (*range(-len(self.data.shape), -len(self._order)), *self._order)

    def _shown(self, terms: Any) -> jax.Array | None:
        """Return a leaf of scales or offsets as numbers, in this tensor's order of axes."""
        check_leaves(self)
        fmt = self.scheme.scale_format
        if terms is None or fmt is None:
            return None
        numbers = unnested(terms) if has_own_dtype(fmt) else stored_terms(self, terms)
        return from_stored(self, numbers)

    def _transposed(self, axes: Sequence[int]) -> "QArray":
        check_one_axis(self)
        return self if self._scalar else dataclasses.replace(self, _order=shortest_order(axes))


def assemble(
    codes: jax.Array,
    scale: jax.Array | QArray | None,
    zero_codes: jax.Array | None,
    tensor_scale: jax.Array | None,
    scheme: Scheme,
    order: tuple[int, ...],
) -> QArray:
    """Make a tensor from unpacked parts that have the quantized axis last."""
    unpacked = QArray(codes, scale, zero_codes, tensor_scale, None, scheme, order, (0, 0))
    return with_codes(unpacked, codes, zero_codes)


def labelled(q: QArray, scheme: Scheme) -> QArray:
    """Give `q` this scheme, which must store values as its own does.

    A scheme's name and rule are no part of a tensor's type, so a jitted function returns those of
    its first caller. This puts the present caller's back.
    """
    return dataclasses.replace(q, scheme=scheme)


def with_rotation(q: QArray, block: int) -> QArray:
    """Read the same codes as those of values that were rotated in blocks of this length."""
    if block == q.rotation:
        return q
    check_block(block, math.prod(q._span) if q._span else q.shape[q.axis])
    return dataclasses.replace(q, rotation=int(block))


def as_scalar(q: QArray, scalar: bool) -> QArray:
    """Say of `q` whether its stored axis of length 1 is hidden, as it is for a scalar."""
    return dataclasses.replace(q, _scalar=scalar)


def as_matrices(q: QArray) -> QArray:
    """Turn `[..., K, N]` or `[K]` into a stack of `[N, K]`, with all batch axes in each leaf."""
    batch = q.shape[:-2]
    rank = len(batch) + 2

    def transposed(stored: Any) -> Any:
        if stored is None:
            return None
        array = stored[None] if q.ndim == 1 else from_stored(q, stored).mT
        return jnp.broadcast_to(array, (*batch, *array.shape[-2:]))

    def for_each(leaf: jax.Array | None, own_axes: int) -> jax.Array | None:
        if leaf is None:
            return None
        stacked = leaf.ndim - own_axes
        leaf = jnp.expand_dims(leaf, range(stacked, rank - 2))
        return jnp.broadcast_to(leaf, (*batch, *leaf.shape[rank - 2 :]))

    zero = None if q.scheme.symmetric else transposed(stored_zero_codes(q))
    codes = transposed(stored_codes(q))
    scale = transposed(q._scale)
    stack = assemble(codes, scale, zero, for_each(q.tensor_scale, 0), q.scheme, (-1,))
    if q.axis == max(-q.ndim, -2):  # already packed along K
        stack = dataclasses.replace(stack, data=transposed(q.data))
    permutation = for_each(q.permutation, 1)
    channel_scale = for_each(q.channel_scale, 1)
    return dataclasses.replace(stack, permutation=permutation, channel_scale=channel_scale)


def in_one_level(q: QArray) -> tuple[QArray, QArray | None]:
    """Split `q` into a tensor with plain scales and, if it has offsets, what each block adds."""
    scheme = q.scheme
    if not (scheme.offsets or scheme.nested):
        return q, None
    plain = get_scheme(scheme, offsets=False, nested=None, scale="absmax")
    main = dataclasses.replace(q, _scale=unnested(q._scale), _offset=None, scheme=plain)
    if not scheme.offsets:
        return main, None
    # Centred on zero, its codes leave no two large sums to cancel.
    added = plain.implied_zero * stored_scale(q) - stored_terms(q, q._offset)
    exact = Scheme("fp32", scale_format=None)
    return main, assemble(added.view(jnp.uint32), None, None, None, exact, q._order)
