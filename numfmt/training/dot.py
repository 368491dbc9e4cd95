"""`dot_general` and `ragged_dot` with a state: axes, sharding and bookkeeping."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from numfmt.native.launch import varying, varying_along
from numfmt.ops.choice import Implementation
from numfmt.quant.sharding import spec_of
from numfmt.tracing.matrices import as_matrices, in_tiles
from numfmt.training import arrangements, counters, kernel_choice, keys, products
from numfmt.training.derivatives import Probe
from numfmt.training.dot_state import DotState, check_dot_types, check_single
from numfmt.training.products import ProductOptions
from numfmt.training.state import ScalingState

Dimensions = tuple[tuple[tuple[int, ...], ...], ...]  # dimension numbers that can be hashed
OutSharding = jax.NamedSharding | jax.P | None


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    state: DotState,
    update: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, DotState]:
    """Compute `lax.dot_general`, and both products of its gradient, in low precision.

    Pass the returned state to the next use, and differentiate with `value_and_grad`. With batch
    axes, each matrix has scales of its own. Forward mode and second derivatives are those of the
    dense product.

    Args:
      lhs: the activations.
      rhs: the weights.
      dimension_numbers: as in `lax.dot_general`.
      precision: must be None; the recipe sets the precision, and sums are float32.
      preferred_element_type: the result's dtype; by default that of the operands.
      state: from `recipe.init_dot()`.
      update: if false, the scales are used and the state comes back unchanged.
      out_sharding: as in `lax.dot_general`.
      implementation: as in `matmul`.

    Returns:
      The product, and the state with this use noted.

    Raises:
      TypeError: unless the operands are floats and the state is from `init_dot`.
      ValueError: if a precision is given, or the state is a stack.

    Examples:
      >>> import numfmt as nf
      >>> state = nf.DelayedScaling().init_dot()
      >>> y, state = dot_general(jnp.ones(4), jnp.full(4, 3.0), (([0], [0]), ([], [])), state=state)
      >>> float(y), float(state.rhs.latest_amax)
      (12.0, 3.0)
    """
    lhs = jnp.asarray(lhs)
    rhs = jnp.asarray(rhs)
    _check(lhs, rhs, precision, state)
    dimensions = tuple(tuple(map(tuple, pair)) for pair in dimension_numbers)
    dtype = jnp.dtype(preferred_element_type or jnp.promote_types(lhs.dtype, rhs.dtype))
    run = functools.partial(
        _dot, dimensions=dimensions, dtype=dtype, update=update, implementation=implementation
    )
    spec = None
    if out_sharding is not None or jax.sharding.get_abstract_mesh().explicit_axes:
        result = _abstract_result(lhs, rhs, dimension_numbers, dtype, out_sharding)
        spec = result.sharding and result.sharding.spec
    return _with_state(run, (lhs, rhs), state, update, spec)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    preferred_element_type: DTypeLike | None = None,
    *,
    state: DotState,
    update: bool = True,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, DotState]:
    """Compute `lax.ragged_dot`, and both products of its gradient, in low precision.

    Each group has scales of its own, for its weights, its rows and their gradient. The state is
    threaded as for `dot_general`.

    Args:
      lhs: `[rows, inputs]`, sorted by group.
      rhs: `[groups, inputs, outputs]`.
      group_sizes: the number of rows in each group. Rows past the last group give zeros.
      preferred_element_type: the result's dtype; by default that of the operands.
      state: from `recipe.init_dot()`.
      update: if false, the scales are used and the state comes back unchanged.
      implementation: as in `matmul`.

    Returns:
      The product, `[rows, outputs]`, and the state with this use noted.

    Raises:
      TypeError: unless the operands are floats and the state is from `init_dot`.
      ValueError: if the shapes do not fit each other, or the state is a stack.

    Examples:
      >>> import numfmt as nf
      >>> experts = jnp.stack([jnp.ones((4, 1)), jnp.full((4, 1), 2.0)])
      >>> state = nf.MXFP8Scaling().init_dot()
      >>> y, state = ragged_dot(jnp.ones((3, 4)), experts, jnp.array([1, 2]), state=state)
      >>> y[:, 0].tolist()
      [4.0, 8.0, 8.0]
    """
    lhs = jnp.asarray(lhs)
    rhs = jnp.asarray(rhs)
    sizes = jnp.asarray(group_sizes)
    _check(lhs, rhs, None, state)
    ranks = lhs.ndim, rhs.ndim, sizes.ndim
    if ranks != (2, 3, 1) or rhs.shape[:2] != (len(sizes), lhs.shape[1]) or not len(sizes):
        raise ValueError(
            "ragged_dot takes [rows, inputs], [groups, inputs, outputs] and [groups], "
            f"not {lhs.shape}, {rhs.shape} and {sizes.shape}"
        )
    dtype = jnp.dtype(preferred_element_type or jnp.promote_types(lhs.dtype, rhs.dtype))
    run = functools.partial(_ragged_dot, dtype=dtype, update=update, implementation=implementation)
    return _with_state(run, (lhs, rhs, sizes), state, update, jax.P(spec_of(lhs)[0]))


def _with_state(
    run: Callable[..., tuple[jax.Array, tuple]],
    arrays: tuple[jax.Array, ...],
    state: DotState,
    update: bool,
    spec: jax.P | None,
) -> tuple[jax.Array, DotState]:
    """Call `run`, and put its updates into the state. On explicit axes, its result has `spec`."""
    explicit_axes = jax.sharding.get_abstract_mesh().explicit_axes
    if explicit_axes:
        run = jax.sharding.auto_axes(run, axes=explicit_axes, out_sharding=(spec, jax.P()))
    y, updates = run(*arrays, _without_unread_leaves(state))
    if not update:
        return y, state
    lhs_counts, rhs_counts, key, probe = updates
    return y, dataclasses.replace(
        state,
        lhs=dataclasses.replace(state.lhs, _this_step=lhs_counts),
        rhs=dataclasses.replace(state.rhs, _this_step=rhs_counts),
        _key=key,
        _probe=probe,
    )


def _without_unread_leaves(state: DotState) -> DotState:
    """Drop the leaves that a product does not read, since tracing takes time for each one."""

    def pruned(tensor: ScalingState) -> ScalingState:
        return dataclasses.replace(tensor, non_finite=None, _last_step=None, history=None)  # type: ignore[arg-type]

    return dataclasses.replace(
        state, lhs=pruned(state.lhs), rhs=pruned(state.rhs), grad=pruned(state.grad)
    )


def _abstract_result(
    lhs: jax.Array,
    rhs: jax.Array,
    dimensions: lax.DotDimensionNumbers,
    dtype: jnp.dtype,
    sharding: OutSharding,
) -> jax.ShapeDtypeStruct:
    """Return the type of the dense product. Bad shapes or shardings raise JAX's own errors."""

    def plain(a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.dot_general(a.astype(dtype), b.astype(dtype), dimensions, out_sharding=sharding)

    return jax.eval_shape(plain, lhs, rhs)


def _check(lhs: jax.Array, rhs: jax.Array, precision: lax.PrecisionLike, state: DotState) -> None:
    if not isinstance(state, DotState):
        raise TypeError(f"state must come from recipe.init_dot(), not be a {type(state).__name__}")
    check_single(state.lhs)
    check_dot_types(state)
    if precision is not None:
        raise ValueError(f"the recipe sets the precision, so pass None rather than {precision}")
    for operand in lhs, rhs:
        if not jnp.issubdtype(operand.dtype, jnp.floating):
            raise TypeError(f"operands must be floats, not {operand.dtype}")
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if manual and not varying(lax.axis_index(manual[0])):
        raise ValueError("shard_map needs check_vma=True, or each device would keep its own amax")


@functools.partial(jax.jit, static_argnames=("dimensions", "dtype", "update", "implementation"))
def _dot(
    lhs: jax.Array,
    rhs: jax.Array,
    state: DotState,
    *,
    dimensions: Dimensions,
    dtype: jnp.dtype,
    update: bool,
    implementation: Implementation | None,
) -> tuple[jax.Array, tuple]:
    """Return the product and, with `update`, the operands' new counts, the key and the probe."""
    _abstract_result(lhs, rhs, dimensions, dtype, None)  # type: ignore[arg-type]
    (lhs_inner, rhs_inner), (lhs_batch, rhs_batch) = dimensions
    rows = [axis for axis in range(lhs.ndim) if axis not in lhs_inner + lhs_batch]
    columns = [axis for axis in range(rhs.ndim) if axis not in rhs_inner + rhs_batch]
    x = as_matrices(lhs, lhs_batch, rows, lhs_inner)
    w = as_matrices(rhs, rhs_batch, rhs_inner, columns)
    shape = [lhs.shape[axis] for axis in (*lhs_batch, *rows)] + [rhs.shape[a] for a in columns]
    in_batch = math.prod(x.shape[:-2]) != 1
    if not in_batch:
        x = x.reshape(x.shape[-2:])
        w = w.reshape(w.shape[-2:])
    options = _options(x, w, state, dtype, update, implementation, in_batch)
    y, updates = _noted(functools.partial(_each_matrix, options=options), x, w, state, update)
    return y.reshape(shape), updates


@functools.partial(jax.jit, static_argnames=("dtype", "update", "implementation"))
def _ragged_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    state: DotState,
    *,
    dtype: jnp.dtype,
    update: bool,
    implementation: Implementation | None,
) -> tuple[jax.Array, tuple]:
    """Return what `_dot` does, for a ragged product."""
    recipe = state.recipe
    tiles = in_tiles(lhs, sizes, arrangements.tile_height(len(lhs), len(rhs), recipe))
    shared_scales = arrangements.has_shared_scales(recipe)
    experts = arrangements.Experts(tiles.owners, tiles.used, len(lhs), len(rhs), shared_scales)
    options = _options(tiles.rows, rhs, state, dtype, update, implementation, in_batch=True)

    def multiply(x: jax.Array, w: jax.Array, probe: Probe, scales: DotState) -> tuple:
        return products.product(x, w, probe, scales, experts, options)

    y, updates = _noted(multiply, tiles.rows, rhs, state, update)
    return tiles.restored(y), updates


def _options(
    x: jax.Array,
    w: jax.Array,
    state: DotState,
    dtype: jnp.dtype,
    update: bool,
    implementation: Implementation | None,
    in_batch: bool,
) -> ProductOptions:
    x_type, w_type = (jax.ShapeDtypeStruct(each.shape[-2:], each.dtype) for each in (x, w))
    backends = kernel_choice.choose(implementation, x, w, dtype, state.recipe)
    backends = backends._replace(accumulator=state.recipe.accumulator)
    return ProductOptions(x_type, w_type, dtype, update, backends, in_batch)


def _noted(
    multiply: Callable[..., tuple], x: jax.Array, w: jax.Array, state: DotState, update: bool
) -> tuple[jax.Array, tuple]:
    """Call `multiply(x, w, probe, state)`. Return its product, and the updates of the state."""
    # Under shard_map, the transpose of this sums the gradient of a replicated operand.
    axes = varying(x) | varying(w) | varying(state.lhs.amax)
    x = varying_along(axes, x)
    w = varying_along(axes, w)
    scales = lax.stop_gradient(dataclasses.replace(state, _probe=None))
    y, probe, x_counts, w_counts = multiply(x, w, state._probe if update else None, scales)
    if not update:
        return y, ()
    lhs_counts = counters.noted(state.lhs._this_step, lax.stop_gradient(x_counts))
    rhs_counts = counters.noted(state.rhs._this_step, lax.stop_gradient(w_counts))
    return y, (lhs_counts, rhs_counts, keys.next_key(state._key), probe)


def _each_matrix(
    x: jax.Array, w: jax.Array, probe: Probe, state: DotState, options: ProductOptions
) -> tuple[jax.Array, Probe, jax.Array, jax.Array]:
    """Run `products.product` with separate scales for each matrix of a batch."""
    if x.ndim == 2:
        return products.product(x, w, probe, state, arrangements.Pair(), options)
    each = jax.vmap(
        lambda x, w: _each_matrix(x, w, probe, state, options), out_axes=(0, None, 0, 0)
    )
    y, threaded, x_counts, w_counts = each(x, w)
    return y, threaded, counters.of_parts(x_counts), counters.of_parts(w_counts)
