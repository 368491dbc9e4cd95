"""Following a parameter through transposes, reshapes, casts and slices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp


class AxisFactor(NamedTuple):
    """An axis of a parameter, or one of those that a reshape split it into. None has length 1."""

    origin: int
    size: int


Factors = tuple[AxisFactor, ...]


class Take(NamedTuple):
    """Index one of `factors`. `index` may be a function of the equation's operands."""

    factors: Factors
    position: int
    index: Any


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """What a variable holds of one parameter.

    Attributes:
      leaf: the parameter's place among the flat arguments.
      name: its path, and any static indices.
      factors: the part that is held, in the parameter's own order. None if the variable was
        computed from the parameter, and so only bears its name.
      axes: for each of the variable's axes, the factors that it is made of.
      takes: how the equation that made this variable indexed its operand.
      picked: the parameter's axes that were indexed.
      cut: those that were sliced.
      scans: the number and the length of each scan that runs over it.
    """

    leaf: int
    name: str
    factors: Factors | None
    axes: tuple[tuple[int, ...], ...]
    takes: tuple[Take, ...] = ()
    picked: frozenset[int] = frozenset()
    cut: frozenset[int] = frozenset()
    scans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, leaf: int, name: str, shape: Sequence[int]) -> "View":
        factors = tuple(AxisFactor(axis, size) for axis, size in enumerate(shape) if size != 1)
        axes = [tuple(i for i, f in enumerate(factors) if f.origin == a) for a in range(len(shape))]
        return cls(leaf, name, factors if all(shape) else None, tuple(axes))

    def but(self, **changes: Any) -> "View":
        return dataclasses.replace(self, **changes)

    def name_only(self) -> "View":
        return self.but(factors=None, axes=(), takes=())

    def transposed(self, order: Sequence[int]) -> "View":
        return self if self.factors is None else self.but(axes=tuple(self.axes[a] for a in order))

    def reshaped(self, shape: Sequence[int]) -> "View":
        if self.factors is None:
            return self
        waiting = [(i, self.factors[i].size) for axis in self.axes for i in axis]
        pieces: list[tuple[int, int, int]] = []  # the old factor, the size, the new axis
        for axis, left in enumerate(shape):
            while left > 1:
                old, size = waiting.pop(0)
                if left % size and size % left:
                    return self.name_only()
                if size > left:
                    waiting.insert(0, (old, size // left))
                pieces.append((old, min(size, left), axis))
                left //= min(size, left)
        order = sorted(range(len(pieces)), key=lambda i: pieces[i][0])
        factors = tuple(AxisFactor(self.factors[pieces[i][0]].origin, pieces[i][1]) for i in order)
        axes = [
            tuple(order.index(i) for i, piece in enumerate(pieces) if piece[2] == axis)
            for axis in range(len(shape))
        ]
        return self.but(factors=factors, axes=tuple(axes))

    def indexed(self, axis: int, index: Any, shape: Sequence[int] = ()) -> "View":
        """With `shape`, that of the index, in place of `axis`."""
        if self.factors is None or len(self.axes[axis]) > 1:
            return self.name_only()
        if not self.axes[axis]:
            axes = (*self.axes[:axis], *[()] * len(shape), *self.axes[axis + 1 :])
            return self.but(axes=axes) if math.prod(shape) == 1 else self.name_only()
        (at,), sizes = self.axes[axis], [size for size in shape if size != 1]
        origin, places = self.factors[at].origin, iter(range(at, at + len(sizes)))
        old = [tuple(i + (len(sizes) - 1) * (i > at) for i in each) for each in self.axes]
        new = [() if size == 1 else (next(places),) for size in shape]
        added = (AxisFactor(origin, size) for size in sizes)
        return self.but(
            factors=(*self.factors[:at], *added, *self.factors[at + 1 :]) if all(shape) else None,
            axes=(*old[:axis], *new, *old[axis + 1 :]),
            takes=(*self.takes, Take(self.factors, at, index)),
            picked=self.picked | {origin},
        )

    def sliced(self, axis: int, start: int, stop: int) -> "View":
        if stop == start + 1:
            return self.but(name=f"{self.name}/{start}").indexed(axis, start, (1,))
        named = self.but(name=f"{self.name}/{start}:{stop}")
        if self.factors is None or stop == start:
            return named.name_only()
        at, *inner = self.axes[axis]
        step = math.prod(self.factors[i].size for i in inner)
        if start % step or stop % step or stop - start == step:
            return named.name_only()
        take = Take(self.factors, at, slice(start // step, stop // step))
        return named.shortened(at, (stop - start) // step).but(takes=(*self.takes, take))

    def shortened(self, at: int, size: int) -> "View":
        assert self.factors is not None
        origin = self.factors[at].origin
        factors = (*self.factors[:at], AxisFactor(origin, size), *self.factors[at + 1 :])
        return self.but(factors=factors, cut=self.cut | {origin})


def followed(eqn: Any, view: View) -> list[View] | None:
    """The views that an equation gives of its first operand, or None if it computes."""
    if (rule := _RULES.get(eqn.primitive.name)) is None:
        return None
    result = rule(eqn, view.but(takes=()) if view.takes else view)
    return [result] if isinstance(result, View) else result


def _reshape(eqn: Any, view: View) -> View | None:
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if order := eqn.primitive.name == "reshape" and eqn.params["dimensions"]:
        view = view.transposed(order)
    return view.reshaped(after.shape) if before.size == after.size else None


def _cast(eqn: Any, view: View) -> View | None:
    dtype = eqn.outvars[0].aval.dtype
    return view if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1 else None


def _slice(eqn: Any, view: View) -> View:
    starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
    for axis, size in enumerate(eqn.invars[0].aval.shape):
        if (starts[axis], stops[axis]) != (0, size):
            view = view.sliced(axis, starts[axis], stops[axis])
    return view if {*(eqn.params["strides"] or [1])} == {1} else view.name_only()


def _split(eqn: Any, view: View) -> list[View]:
    axis, views, start = eqn.params["axis"], [], 0
    for size in map(int, eqn.params["sizes"]):
        whole = size == eqn.invars[0].aval.shape[axis]
        views.append(view if whole else view.sliced(axis, start, start := start + size))
    return views


def _unstack(eqn: Any, view: View) -> list[View]:
    each = range(len(eqn.outvars))
    return [view.but(name=f"{view.name}/{i}").indexed(eqn.params["axis"], i) for i in each]


def _dynamic_slice(eqn: Any, view: View) -> View:
    sizes = zip(eqn.invars[0].aval.shape, eqn.params["slice_sizes"], strict=True)
    for axis, (before, after) in enumerate(sizes):
        if after == 1 < before:

            def index(operands: Any, axis: int = axis, last: int = before - 1) -> Any:
                return jnp.clip(operands[1 + axis], 0, last)

            view = view.indexed(axis, index, (1,))
        elif after != before:
            view = view.name_only()
    return view


def gathered_axis(eqn: Any) -> int | None:
    """The axis that a gather picks along, if it takes the others whole."""
    numbers, shape = eqn.params["dimension_numbers"], eqn.invars[0].aval.shape
    short = [axis for axis, size in enumerate(eqn.params["slice_sizes"]) if size != shape[axis]]
    if len(short) != 1 or eqn.params["slice_sizes"][short[0]] != 1 or numbers.operand_batching_dims:
        return None
    plain = short[0] in numbers.start_index_map and {*numbers.collapsed_slice_dims} <= {*short}
    return short[0] if plain else None


def gather_indices(eqn: Any, operands: Any) -> Any:
    return operands[1][
        ..., eqn.params["dimension_numbers"].start_index_map.index(gathered_axis(eqn))
    ]


def _gather(eqn: Any, view: View) -> View | None:
    if (axis := gathered_axis(eqn)) is None:
        return None
    numbers, shape = eqn.params["dimension_numbers"], eqn.invars[0].aval.shape
    batch = eqn.invars[1].aval.shape[:-1]
    kept = (1,) * (axis not in numbers.collapsed_slice_dims)

    def index(operands: Any) -> Any:
        indices = jnp.clip(gather_indices(eqn, operands), 0, shape[axis] - 1)
        return indices.reshape([size for size in batch if size != 1])

    view = view.indexed(axis, index, batch + kept)
    picks = [*range(axis, axis + len(batch))]
    whole = [a for a in range(len(shape) - 1 + len(batch) + len(kept)) if a not in picks]
    rank = eqn.outvars[0].aval.ndim
    return view.transposed(
        [(whole if a in numbers.offset_dims else picks).pop(0) for a in range(rank)]
    )


_SAME_VALUES = "copy", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient"
_RULES: dict[str, Callable[[Any, View], View | list[View] | None]] = {
    **dict.fromkeys(_SAME_VALUES, lambda _, view: view),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze"), _reshape),
    "convert_element_type": _cast,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "slice": _slice,
    "split": _split,
    "transpose": lambda eqn, view: view.transposed(eqn.params["permutation"]),
    "unstack": _unstack,
}
