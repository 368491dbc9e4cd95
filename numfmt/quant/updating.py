"""`q.at[index].set(values)`: replacing whole blocks of a `QArray`.

The new values first become a `QArray` of `[count, *sizes]` in stored order, with the contents of
each window that the index selects. Its leaves are then written into those of `q`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from numfmt.formats.rounding import Rounding, check_rounding
from numfmt.formats.widening import as_real, to_device, widen
from numfmt.quant import scales, shaping
from numfmt.quant.blocks import block_shape, to_blocks
from numfmt.quant.conversion import in_stored_basis, quantize_with, stack_axes
from numfmt.quant.leaves import check_leaves
from numfmt.quant.platforms import is_traced
from numfmt.quant.qarray import QArray
from numfmt.quant.regions import Mode, Selection, Windows, selected
from numfmt.quant.scale_codes import encode_scales, largest_scale
from numfmt.quant.scheme import difference, get_scheme
from numfmt.quant.shaping import PER_BLOCK, PER_TENSOR
from numfmt.quant.sharding import partitioned, spec_of
from numfmt.quant.storage import from_stored, merged, moves_inputs

# A tensor's own largest value may come back this much larger, after a trip through bf16.
_ROUNDING_SLACK = 1 + 2.0**-8


@dataclasses.dataclass(frozen=True)
class Indexer:
    """`q.at`, which takes an index."""

    q: QArray

    def __getitem__(self, index: Any) -> "IndexedQArray":
        return IndexedQArray(self.q, index)


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedQArray:
    """`q.at[index]`, which reads or replaces the values at an index."""

    q: QArray
    index: Any

    def get(self) -> QArray:
        """Return `q[index]`."""
        return self.q[self.index]

    def set(
        self,
        values: ArrayLike | QArray,
        *,
        mode: Mode = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        rounding: Rounding = "nearest_even",
        key: jax.Array | None = None,
        random_bits: int | None = None,
    ) -> QArray:
        """Return a tensor in which whole blocks are replaced, and all others keep their bits.

        Under `jit`, the update is in place if the tensor is donated. A fault that shows only in
        traced numbers cannot raise an error there, so the blocks that it concerns become NaN.

        Args:
          values: real numbers, which are broadcast and then quantized by the tensor's scheme. Or a
            `QArray` that is stored alike, whose codes and scales are copied.
          mode: what becomes of an index that is out of bounds, as for `jax.Array.at`. By default,
            its update is dropped.
          indices_are_sorted: a hint that `jax.Array.at` takes. It makes no difference here.
          unique_indices: a promise that no index repeats, which saves a sort. Otherwise the last
            update of a position is the one that stays.
          rounding: how the elements are rounded, as in `quantize`.
          key: a random key, for stochastic rounding only.
          random_bits: how many random bits stochastic rounding has, as in `quantize`.

        Returns:
          A tensor of the same pytree type.

        Raises:
          ValueError: if the index cuts a block, the values exceed what a tensor scale allows, or
            they are a `QArray` that is stored in another way.
          IndexError: if the index does not suit the tensor's shape.
        """
        q = self.q
        check_rounding(rounding, key, random_bits)
        check_leaves(q)
        shaping.check_has_axis(merged(q))
        if not isinstance(values, QArray):
            values = to_device(as_real(values))
        elif rounding != "nearest_even":
            raise ValueError("the codes of a QArray are copied, so it takes no rounding")
        q = _with_stacked_scales(q)

        def updated(q: QArray, values: Any, key: jax.Array | None) -> QArray:
            selection = selected(self.index, q.shape, mode, unique_indices)
            _check_broadcasts(values.shape, selection.shape)
            if not math.prod(selection.shape) or not q.size:
                return q
            windows, is_aligned = _on_block_edges(q, _stored_windows(q, selection.windows))
            if isinstance(values, QArray):
                part = _copied(q, values, selection, windows)
            else:
                contents = selection.as_contents(values, selection.windows.sizes)
                part = _quantized(q, _stored(q, contents), windows, rounding, key, random_bits)
            if is_traced(is_aligned):
                part = _nan_unless(is_aligned, part)
            return _written(q, part, windows)

        def as_sharded_before(_: QArray) -> QArray:
            return jax.tree.map(lambda leaf: jax.P(*spec_of(leaf)), q)

        return partitioned(updated, as_sharded_before, q, values, key)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse the arithmetic updates of `jax.Array.at`."""
        raise NotImplementedError(
            "QArray.at has only set and get, since arithmetic would round the values again; "
            "compute on dequantize(q[index]), and set the result"
        )

    add = subtract = multiply = mul = divide = power = min = max = apply = _refuse


def _check_broadcasts(given: Sequence[int], wanted: Sequence[int]) -> None:
    pairs = zip(reversed(given), reversed(wanted), strict=False)
    if len(given) > len(wanted) or any(length not in (1, target) for length, target in pairs):
        raise ValueError(f"values of shape {given} do not fit an index that selects {wanted}")


def _with_stacked_scales(q: QArray) -> QArray:
    """Give a scale to each tensor in a stack, if only some of the stack's axes have their own."""
    if q.scheme.block != "tensor":
        return q
    count = stack_axes(q)

    def repeated(_: str, leaf: jax.Array) -> jax.Array:
        return jnp.broadcast_to(leaf, (*q.data.shape[:count], *leaf.shape[count:]))

    return shaping.changed(q, PER_BLOCK, repeated)


def _stored(q: QArray, contents: jax.Array) -> jax.Array:
    """Transpose the contents of windows from the order of `q`'s axes to that of its leaves."""
    axes = shaping.quantized_axes(q)
    count, *sizes = contents.shape
    contents = contents.reshape(count, *sizes[: axes.start], -1, *sizes[axes.stop :])
    return contents.transpose([0, *(np.argsort(q._axes) + 1)])


def _stored_windows(q: QArray, windows: Windows) -> Windows:
    """Put the axes of windows in stored order, with all that blocks run over as one."""
    axes = shaping.quantized_axes(q)
    inner = slice(axes.start + 1, axes.stop)
    if windows.sizes[inner] != windows.shape[inner]:
        raise ValueError(
            f"the blocks of {q} run over {len(axes)} axes, so only the first of those takes an "
            "index; or reshape them to one"
        )
    inner_size = math.prod(windows.shape[inner])

    def stored(entries: Sequence[Any]) -> tuple[Any, ...]:
        joined = [*entries[: axes.start], entries[axes.start] * inner_size, *entries[axes.stop :]]
        return tuple(joined[axis] for axis in np.argsort(q._axes))

    shape, sizes, starts = map(stored, (windows.shape, windows.sizes, windows.starts))
    return Windows(shape, sizes, starts, windows.kept)


def _block_extents(q: QArray, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Count the values that share a scale, along each stored axis."""
    if q._scale is None:
        return (1,) * len(shape)
    # In a stack, even an axis that a tile or a tensor would span may have a scale for each index.
    each = zip(block_shape(q.scheme.block, shape), q._scale.shape, shape, strict=True)
    return tuple(1 if blocks == length else extent for extent, blocks, length in each)


def _on_block_edges(q: QArray, windows: Windows) -> tuple[Windows, Any]:
    """Refuse windows that cut a block. Also return, for traced starts, whether they cut none."""
    units = list(_block_extents(q, windows.shape))
    noun = "block"
    if q.scheme.nested:
        units[-1] *= _block_extents(q._scale, q._scale.shape)[-1]
        noun = "super-block"
    if moves_inputs(q) and not windows.cover(-1):
        raise ValueError(
            f"the blocks along axis {q.axis} of {q} are permuted, rotated or scaled, so an update "
            "must span that axis"
        )

    is_aligned: Any = np.ones(windows.count, bool)
    starts = list(windows.starts)
    for axis, unit in enumerate(units):
        start, size, length = starts[axis], windows.sizes[axis], windows.shape[axis]
        if unit == 1 or size == length:
            continue
        if is_traced(start) and size % unit == 0:
            is_aligned = is_aligned & (start % unit == 0)
            starts[axis] = start - start % unit
        elif is_traced(start) or _cuts_block(start, size, length, unit):
            raise ValueError(_cut_message(q, axis, unit, length, noun))
    return dataclasses.replace(windows, starts=tuple(starts), multiple=units[-1]), is_aligned


def _cuts_block(start: Any, size: int, length: int, unit: int) -> bool:
    """Say whether any window starts or ends inside a block. The last block may be short."""
    end = start + size
    return bool(np.any((start % unit != 0) | ((end % unit != 0) & (end != length))))


def _cut_message(q: QArray, stored_axis: int, unit: int, length: int, noun: str) -> str:
    axis = q._axes.index(stored_axis - len(q._axes)) - len(q._axes)
    if axis < q.axis:
        axis -= max(len(q._span) - 1, 0)
    if unit >= length:
        cause = f"all {length} values along axis {axis} share a scale"
        way_out = "Write that whole axis"
    else:
        cause = f"each {noun} of {unit} along axis {axis} shares a scale"
        way_out = f"Write a slice from one multiple of {unit} to another, or to the end"
    return (
        f"this update would change other values of {q}, since {cause}. {way_out}; or use a scheme "
        "whose blocks run only along an axis that you write whole"
    )


def _shared_windows(q: QArray, name: str, windows: Windows) -> Windows:
    """Find the windows in one of the `PER_TENSOR` leaves, once it has the rank of the codes."""
    leading = getattr(q, name).ndim - PER_TENSOR[name]
    rank = len(windows.shape)
    shared = range(leading, rank - PER_TENSOR[name])
    return windows.in_blocks([windows.shape[axis] if axis in shared else 1 for axis in range(rank)])


def _read_shared(q: QArray, name: str, windows: Windows) -> jax.Array:
    """Gather what one of the `PER_TENSOR` leaves holds for each window."""
    own = _shared_windows(q, name, windows)
    return own.read(jnp.reshape(getattr(q, name), own.shape))


def _replaces(q: QArray, name: str, windows: Windows) -> bool:
    """Say whether the windows hold all the values that depend on their entries of this leaf."""
    return windows.cover(getattr(q, name).ndim - PER_TENSOR[name])


def _quantized(
    q: QArray,
    x: jax.Array,
    windows: Windows,
    rounding: Rounding,
    key: jax.Array | None,
    random_bits: int | None,
) -> QArray:
    """Quantize the contents of the windows. Only a new tensor scale is a leaf of the result."""
    if moves_inputs(q):
        names = [name for name in ("permutation", "channel_scale") if getattr(q, name) is not None]
        basis: dict[str, Any] = {name: _read_shared(q, name, windows) for name in names}
        x = in_stored_basis(widen(x), dataclasses.replace(q, **basis))

    scheme = q.scheme
    if isinstance(scheme.block, tuple) and (1, *_block_extents(q, windows.shape))[-2] == 1:
        scheme = get_scheme(scheme, block=scheme.block[1])
    stacked = stack_axes(q)
    has_own_scales = scheme.block == "tensor" or stacked > 0
    given = None
    if q.tensor_scale is not None:
        if _replaces(q, "tensor_scale", windows) and stacked == q.tensor_scale.ndim:
            has_own_scales = True
        elif has_own_scales:
            given = _read_shared(q, "tensor_scale", windows)
            given = given.reshape(given.shape[: stacked + 1])
            given = jnp.broadcast_to(given, x.shape[: stacked + 1])
        else:
            given = q.tensor_scale

    def quantized(x: jax.Array, key: jax.Array | None, given: jax.Array | None) -> QArray:
        return quantize_with(x, scheme, -1, rounding, key, None, given, None, random_bits)

    quantize_each: Callable[..., QArray] = quantized
    for _ in range(stacked + 1 if has_own_scales else 0):
        quantize_each = functools.partial(_for_each, quantize_each)
    part = quantize_each(x, key, given)
    if given is None:
        return part
    part = dataclasses.replace(part, tensor_scale=None)
    return _required(
        _is_in_range(x, part, given),
        part,
        f"the values are too large for the tensor scale of {q}, which cannot change without "
        "changing its other values; make the tensor with zeros(..., amax=), or use a scheme with "
        "one level of scales, such as mxfp4",
    )


def _for_each(
    quantize: Callable[..., QArray], x: jax.Array, key: jax.Array | None, given: jax.Array | None
) -> QArray:
    """Quantize each tensor in a stack by itself, with random bits of its own."""
    if key is not None:
        key = jax.random.split(key, len(x)) if len(x) > 1 else key[None]
    return jax.vmap(quantize)(x, key, given)


def _is_in_range(x: jax.Array, part: QArray, tensor_scale: jax.Array) -> jax.Array:
    """Say of each block of `part` whether a scale can be stored that reaches its values."""
    scheme = part.scheme
    assert scheme.scale_format is not None
    x = widen(lax.stop_gradient(x))
    if scheme.block == "tensor":
        blocks = x.reshape(*part._scale.shape, -1)
    else:
        blocks = to_blocks(x, scheme.block)
    above = jnp.maximum(blocks.max(-1), 0)
    below = jnp.maximum(-blocks.min(-1), 0)
    extent = jnp.maximum(above, below) if scheme.symmetric else above / 2 + below / 2
    steps = scales.levels(scheme) * largest_scale(scheme.scale_format) * _ROUNDING_SLACK
    reach = steps * lax.expand_dims(tensor_scale, range(tensor_scale.ndim, extent.ndim))
    # A block that is not finite has a NaN scale already, as `quantize` promises.
    return (extent <= reach) | ~jnp.isfinite(blocks).all(-1)


def _copied(q: QArray, values: QArray, selection: Selection, windows: Windows) -> QArray:
    """Arrange the leaves of `values` as the contents of the windows."""
    _check_stored_alike(q, values, selection)
    axes = shaping.quantized_axes(q)
    first_own = shaping.quantized_axes(values).start

    def arranged(leaf: jax.Array, own: Windows) -> jax.Array:
        """Arrange a leaf that has the rank of the codes, and stays whole along its last axis."""
        stored_sizes = *own.sizes[:-1], leaf.shape[-1]
        sizes = [stored_sizes[axis] for axis in q._axes]
        sizes[axes.start : axes.start] = [1] * (len(axes) - 1)
        shown = jnp.expand_dims(
            from_stored(values, leaf), range(first_own, first_own + len(axes) - 1)
        )
        try:
            return _stored(q, selection.as_contents(shown, sizes))
        except ValueError:
            raise ValueError(
                f"{values} shares its scales along other axes than {q}; dequantize it first"
            ) from None

    blocks = windows.in_blocks(_block_extents(q, windows.shape))
    part = shaping.changed(values, ["data"], lambda _, leaf: arranged(leaf, windows))
    part = shaping.changed(part, PER_BLOCK, lambda _, leaf: arranged(leaf, blocks))
    for name, own_axes in PER_TENSOR.items():
        leaf = getattr(values, name)
        if leaf is None:
            continue
        leaf = jnp.expand_dims(leaf, range(leaf.ndim - own_axes, values.data.ndim - own_axes))
        new: Any = arranged(leaf, _shared_windows(q, name, windows))
        if not _replaces(q, name, windows):
            part = _required(
                (new == _read_shared(q, name, windows)).all(-1, keepdims=True),
                part,
                f"the values have another {name} than {q}, whose other values depend on it; "
                "dequantize them first",
            )
            new = None
        part = dataclasses.replace(part, **{name: new})
    return part


def _check_stored_alike(q: QArray, values: QArray, selection: Selection) -> None:
    check_leaves(values)
    shaping.check_has_axis(merged(values))
    fault = difference(q.scheme, values.scheme)
    if q.rotation != values.rotation:
        fault = f"their rotations are {q.rotation} and {values.rotation}"
    for name in "permutation", "channel_scale":
        if (getattr(q, name) is None) != (getattr(values, name) is None):
            fault = f"only one has a {name}"
    places = [selection.places[axis] for axis in shaping.quantized_axes(q)]
    added = len(selection.shape) - values.ndim
    own_places = [axis + added for axis in shaping.quantized_axes(values)]
    if places != own_places or any(
        values.shape[place - added] != selection.shape[place] for place in own_places
    ):
        fault = fault or f"the blocks of {values} do not line up with those of {q}"
    if fault:
        raise ValueError(
            f"codes are copied only between tensors that are stored alike, but {fault}; "
            "dequantize the values first"
        )


def _required(holds: jax.Array, part: QArray, message: str) -> QArray:
    """Raise an error unless a condition holds for all blocks. If it is traced, make those NaN."""
    if is_traced(holds) and part._scale is not None:
        return _nan_unless(holds, part)
    if is_traced(holds) or not holds.all():
        raise ValueError(message)
    return part


def _nan_unless(holds: jax.Array, part: QArray) -> QArray:
    """Give a NaN scale to each block for which a condition on its leading axes is false."""
    if isinstance(part._scale, QArray):
        return dataclasses.replace(part, _scale=_nan_unless(holds, part._scale))
    assert part.scheme.scale_format is not None
    nan = encode_scales(np.float32(np.nan), part.scheme.scale_format)
    holds = lax.expand_dims(holds, range(holds.ndim, part._scale.ndim))
    codes = jnp.where(holds, part._scale.view(nan.dtype), nan)
    return dataclasses.replace(part, _scale=codes.view(part._scale.dtype))


def _written(q: QArray, part: QArray, windows: Windows) -> QArray:
    """Write each leaf that `part` has into the same leaf of `q`."""
    bits = q.scheme.element.bits
    blocks = windows.in_blocks(_block_extents(q, windows.shape))
    leaves: dict[str, Any] = {"data": windows.written_codes(jnp.asarray(q.data), part.data, bits)}
    for name in *PER_BLOCK, *PER_TENSOR:
        old = getattr(q, name)
        new = getattr(part, name)
        if new is None:
            continue
        if isinstance(old, QArray):
            leaves[name] = _written(old, new, blocks)
        elif name == "_zero_point":
            leaves[name] = blocks.written_codes(jnp.asarray(old), new, bits)
        elif name in PER_BLOCK:
            leaves[name] = blocks.written(jnp.asarray(old), new)
        else:
            own = _shared_windows(q, name, windows)
            contents = new.reshape(own.count, *own.sizes)
            leaves[name] = own.written(jnp.reshape(old, own.shape), contents).reshape(old.shape)
    return dataclasses.replace(q, **leaves)
