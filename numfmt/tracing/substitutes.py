"""What flows through a program in place of a dense parameter."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from numfmt.native.launch import varying_along
from numfmt.tracing.views import Factors, View


class Substitute(Protocol):
    """A pytree. Each method is told the factors that it now has, and raises `ValueError` if it
    cannot do without decoding."""

    def taken(self, factors: Factors, position: int, index: Any) -> "Substitute":
        """Indexed along one factor."""

    def dense(self, factors: Factors) -> jax.Array:
        """The values, in the order of the factors."""

    def sharded(self, factors: Factors, spec: list[Any], counts: list[int]) -> tuple[Any, Any]:
        """Itself, and its leaves' specs for splitting each factor into so many parts."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Held:
    """A variable's value, while it is a view of a substitute."""

    substitute: Substitute
    view: View = dataclasses.field(metadata={"static": True})


def sizes(factors: Factors) -> list[int]:
    return [factor.size for factor in factors]


def arranged(values: jax.Array, view: View, aval: Any) -> jax.Array:
    """From the order of the factors to that of the variable."""
    assert view.factors is not None
    order = [index for axis in view.axes for index in axis]
    return conformed(values.reshape(sizes(view.factors)).transpose(order).reshape(aval.shape), aval)


def conformed(x: jax.Array, aval: Any) -> jax.Array:
    """With the dtype and the sharding that the rest of the program expects."""
    x = varying_along(aval.manual_axis_type.varying, x.astype(aval.dtype))
    return jax.sharding.reshard(x, aval.sharding) if aval.sharding.mesh.explicit_axes else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Along:
    """An array that has only some of a parameter's axes, and then a last one of its own."""

    array: jax.Array
    origins: frozenset[int] = dataclasses.field(metadata={"static": True})

    def spread(self, factors: Factors) -> jax.Array:
        """With length 1 for each factor that it lacks."""
        shape = [size if origin in self.origins else 1 for origin, size in factors]
        return jnp.reshape(self.array, (*shape, self.array.shape[-1]))

    def taken(self, factors: Factors, position: int, index: Any) -> "Along":
        if factors[position].origin not in self.origins:
            return self
        return Along(self.spread(factors)[(*[slice(None)] * position, index)], self.origins)

    def dense(self, factors: Factors) -> jax.Array:
        return self.spread(factors)[..., 0]

    def sharded(self, factors: Factors, spec: list[Any], counts: list[int]) -> tuple[Any, Any]:
        own = (n if f.origin in self.origins else None for f, n in zip(factors, spec, strict=True))
        specs: Any = jax.P(*own)
        return Along(self.spread(factors), self.origins), Along(specs, self.origins)


def whole(array: Any) -> Along:
    """A dense substitute."""
    return Along(jnp.asarray(array)[..., None], frozenset(range(jnp.ndim(array))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Together:
    """A substitute, and others that are indexed with it."""

    parts: tuple[Any, ...]

    def taken(self, factors: Factors, position: int, index: Any) -> Any:
        return type(self)(tuple(part.taken(factors, position, index) for part in self.parts))

    def dense(self, factors: Factors) -> jax.Array:
        return self.parts[0].dense(factors)

    def sharded(self, factors: Factors, spec: list[Any], counts: list[int]) -> tuple[Any, Any]:
        parts, specs = zip(
            *(each.sharded(factors, spec, counts) for each in self.parts), strict=True
        )
        return type(self)(parts), type(self)(specs)
