"""Each role's tensor as the operands of its two products, with the counts that its state notes."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from numfmt.ops import Choice
from numfmt.training import backends, block_kernels, casting, counters, keys, passes
from numfmt.training.amaxes import Context
from numfmt.training.backends import Backends
from numfmt.training.casting import Matrix, Result, Use
from numfmt.training.casts import Cast
from numfmt.training.dot_state import Role
from numfmt.training.recipes import AXES, PRODUCTS, Recipe


class Operands(NamedTuple):
    """A tensor's copy for each product, by the product's name, and the counts of its cast."""

    copies: dict[str, Matrix]
    counts: jax.Array


class Randomness(NamedTuple):
    """A state's key, and the amaxes that the rounding's keys also depend on, if they are known."""

    key: jax.Array | None
    amaxes: Sequence[jax.Array] = ()


def cast(
    x: jax.Array,
    role: Role,
    recipe: Recipe,
    context: Context,
    randomness: Randomness,
    choice: Backends,
    products: Collection[str] = PRODUCTS,
) -> Operands:
    """Cast the matrix `x` for those of its two products that are in `products`.

    A product that reuses the forward pass's copy gets that copy, which `reused` then decodes.
    """
    casts = {name: each for name, each in recipe._casts(role).items() if name in products}
    uses = [Use(each, AXES[role][name]) for name, each in casts.items()]
    own_amax = functools.cache(lambda: casting.amax_of(x, choice))
    copy_keys: list[jax.Array | None] = [None] * len(uses)
    if any(use.cast.rounding == "stochastic" for use in uses):
        assert randomness.key is not None
        salt = randomness.amaxes or [own_amax()]
        by_axis = keys.for_copies(randomness.key, list(AXES).index(role), salt, x)
        copy_keys = [by_axis[u.axis] if u.cast.rounding == "stochastic" else None for u in uses]

    def by_passes() -> tuple[list[Matrix], jax.Array]:
        return _noted(casting.cast_matrix(x, uses, context, copy_keys, choice), uses)

    def by_kernel(settings: Choice) -> tuple[list[Matrix], jax.Array]:
        return _noted(block_kernels.cast(x, uses, context, copy_keys, settings, choice.named), uses)

    settings = choice.settings(block_kernels.BlockCast.of(uses), (*x.shape, x.shape[1]))
    kernels = {"cuda": functools.partial(by_kernel, settings)} if settings else {}
    made, counts = backends.by_platform(choice, by_passes, **kernels)()
    if _counted(uses).cast.hadamard and not any(use.cast.delayed for use in uses):
        counts = counters.with_amax(counts, own_amax())  # of the tensor, and not of its rotation
    copies = dict(zip(casts, made, strict=True))
    for name in AXES[role]:
        if name in products and name not in casts:
            copies[name] = copies["output"]
    return Operands(copies, counts)


def reused(
    copy: Matrix, product: str, role: Role, recipe: Recipe, like: jax.ShapeDtypeStruct
) -> jax.Array:
    """Decode the forward pass's copy for a backward product, and rotate it as that product does."""
    values = as_seen_forward(copy, role, recipe, like)
    gradients = recipe._casts("gradients")[product]
    if gradients.hadamard is None:
        return values
    use = Use(Cast(None, hadamard=gradients.hadamard), AXES[role][product])
    rows = passes.stored_rows(values, casting.copy_for(use))
    return rows if use.axis == 1 else rows.T


def as_seen_forward(
    copy: Matrix, role: Role, recipe: Recipe, like: jax.ShapeDtypeStruct
) -> jax.Array:
    """Decode the forward pass's copy of a matrix that has the shape and the dtype of `like`."""
    use = Use(recipe._casts(role)["output"], AXES[role]["output"])
    return casting.restored(copy, use, like.shape[use.axis], like.dtype)


def _counted(uses: Sequence[Use]) -> Use:
    """Pick the use whose counts the state shows: the first that rounds."""
    return next((use for use in uses if use.cast.scheme), uses[0])


def _noted(results: Sequence[Result], uses: Sequence[Use]) -> tuple[list[Matrix], jax.Array]:
    """Return the copies, and the counts for the state. Its window must cover each delayed copy."""
    counts = results[uses.index(_counted(uses))].counts
    pairs = zip(results, uses, strict=True)
    delayed = [result.counts[counters.AMAX] for result, use in pairs if use.cast.delayed]
    if delayed and any(use.cast.hadamard for use in uses):
        counts = counters.with_amax(counts, functools.reduce(jnp.maximum, delayed))
    return [result.copy for result in results], counts
