"""GPTQ (Frantar et al., 2022): round one column at a time, and let the rest make up for it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from numfmt.formats import decode, encode
from numfmt.formats.packing import pad_axis
from numfmt.ptq.cholesky import Factor, factored
from numfmt.ptq.statistics import as_floats, checked_weight, dot, least
from numfmt.ptq.turns import Turns, in_turns
from numfmt.quant import QArray, Scheme, fitting, get_scheme, qarray, quantize
from numfmt.quant.blocks import block_shape, to_blocks
from numfmt.quant.conversion import with_scales
from numfmt.quant.elements import Grid, decode_elements, encode_elements
from numfmt.quant.scales import Scales, choose_scales, scale_trials, tensor_scale_for
from numfmt.quant.scheme import SchemeLike, is_fitted

DAMPING = 0.01
FALLBACK = "the Hessian is zero or not finite, so GPTQ fell back to plain rounding"
_PANEL = 32  # columns between updates of the whole matrix, where no block sets that
Rounder = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def gptq(
    w: ArrayLike,
    hessian: ArrayLike,
    scheme: SchemeLike,
    *,
    damping: float = DAMPING,
    act_order: bool = True,
) -> QArray:
    """Quantize `w`, of `[out, in]`, for the least error in `X @ w.T`, given `hessian = X.T @ X`.

    With no usable Hessian, the result is `quantize(w, scheme)`, with a warning.

    Args:
      w: the weights.
      hessian: such as `Statistics` gathers.
      scheme: any. With `scale="search"`, each block takes the scale of least output error.
      damping: this share of the Hessian's mean diagonal is added to it; more, if Cholesky fails.
      act_order: whether the most active inputs go first. Blocks stay whole either way.

    Returns:
      A `QArray` of `[out, in]`.

    Raises:
      ValueError: unless the Hessian is `[in, in]`, and the damping finite and not negative.
    """
    check_damping(damping)
    w, scheme = checked_weight(w, hessian), get_scheme(scheme)
    return or_plainly(w, *solve(w, as_floats(hessian), scheme, damping, act_order))


def check_damping(damping: Any) -> None:
    if not isinstance(damping, jax.core.Tracer) and not 0 <= damping < np.inf:
        raise ValueError(f"damping is a finite share of 0 or more, not {damping}")


def or_plainly(w: jax.Array, q: QArray, damping: jax.Array) -> QArray:
    """`q`; or with a warning, the nearest values, if `solve` found no usable Hessian."""
    if isinstance(damping, jax.core.Tracer):
        jax.debug.callback(_report, damping)
        return lax.cond(jnp.isinf(damping), lambda: quantize(w, q.scheme), lambda: q)
    _report(damping)
    return quantize(w, q.scheme) if np.isinf(damping) else q


def _report(damping: Any) -> None:
    if np.isinf(damping):
        warnings.warn(FALLBACK, stacklevel=4)


def solve(
    w: jax.Array,
    hessian: jax.Array,
    scheme: Scheme,
    damping: float | jax.Array,
    act_order: bool = True,
    outputs: Turns | None = None,
) -> tuple[QArray, jax.Array]:
    """The weights, and the damping that `Factor` reports. `outputs` feeds errors along rows too."""
    q, used = _solve(w, hessian, scheme, damping, act_order, outputs)
    return qarray.labelled(q, scheme), used


@functools.partial(jax.jit, static_argnums=(2, 4))
def _solve(
    w: jax.Array,
    hessian: jax.Array,
    scheme: Scheme,
    damping: float,
    act_order: bool,
    outputs: Turns | None,
) -> tuple[QArray, jax.Array]:
    width = w.shape[1]
    grouped = scheme.scale_format is not None and isinstance(scheme.block, int)
    panel = block_shape(scheme.block, w.shape)[1] if grouped else min(_PANEL, width)
    activity = pad_axis(jnp.diag(hessian), panel)
    order = _order(activity, panel if grouped else 1) if act_order else jnp.arange(len(activity))
    padded = pad_axis(pad_axis(hessian, panel, 0), panel)
    padded += jnp.diag(jnp.where(jnp.arange(len(activity)) < width, 0, activity.max()))
    factor = factored(padded[order][:, order], damping, jnp.diag(hessian).mean())
    columns, place = pad_axis(w, panel).T[order], jnp.argsort(order)[:width]

    def swept(solver: Any, by_row: Any = None) -> Any:
        """`by_row`, which `solver` takes last, has the rows along its last axis."""

        def some_rows(columns: jax.Array, by_row: Any) -> Any:
            return _sweep(columns, factor, panel, lambda *parts: solver(*parts, by_row))

        if outputs is None:
            return some_rows(columns, by_row)[1]
        return in_turns(some_rows, columns, by_row, outputs)

    if is_fitted(scheme):
        outer = fitting.outer_terms(to_blocks(w, scheme.block), scheme)
        in_order = jax.tree.map(lambda each: each.T[order[::panel] // panel], outer)
        codes, terms = swept(functools.partial(_fitted_block, scheme), in_order)
        terms = fitting.Terms(*(each[place[::panel] // panel].T for each in terms))
        return fitting.assembled(
            codes.reshape(-1, len(w))[place].T, terms, outer, scheme
        ), factor.damping
    if grouped:
        tensor = tensor_scale_for(w, scheme)
        codes, per_block = swept(functools.partial(_block_with_its_scales, scheme, tensor))
        blocks = place[::panel] // panel
        scale, zero = (each[blocks].T[..., None] for each in per_block)
        scales: Scales | None = Scales(scale, zero, tensor)
    else:
        scales, grid = _fixed_scales(w, factor.costs[place], scheme)
        blocks = order // block_shape(scheme.block, w.shape)[1]
        codes = swept(functools.partial(_panel, scheme, blocks), grid)
    codes = codes.reshape(-1, len(w))[place].T
    if scales is None:
        return qarray.assemble(codes, None, None, None, scheme, (-1,)), factor.damping
    return with_scales(codes, scales, scheme), factor.damping


def _order(activity: jax.Array, block: int) -> jax.Array:
    """The most active blocks first, and within each the most active columns."""
    by_block = activity.reshape(-1, block)
    columns = jnp.argsort(-by_block, 1) + block * jnp.arange(len(by_block))[:, None]
    return columns[jnp.argsort(-by_block.sum(1))].reshape(-1)


def _sweep(columns: jax.Array, factor: Factor, panel: int, solver: Any) -> Any:
    """Panel by panel, so that nearly all the arithmetic is in one matrix product for each."""

    def step(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        def part(x: jax.Array, axis: int = 0) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, panel, axis)

        incoming = part(factor.feedback, 1)
        own = factor._replace(feedback=part(incoming).T, costs=part(factor.costs))
        error, result = solver(start, part(columns), dot(incoming.T, errors), own)
        return lax.dynamic_update_slice_in_dim(errors, error, start, 0), result

    return lax.scan(step, jnp.zeros_like(columns), jnp.arange(0, len(columns), panel))


def _rounded_in_turn(
    w: jax.Array, shift: jax.Array, own: Factor, rounder: Rounder, trials: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Errors and codes, `[panel, trials, out]`, and the output error of each trial and row."""
    shape = trials, w.shape[1]

    def step(state: tuple[jax.Array, jax.Array], j: jax.Array) -> tuple[tuple, jax.Array]:
        errors, loss = state
        target = (w[j] + shift[j])[None] + dot(own.feedback[j], errors).reshape(shape)
        codes, values = rounder(j, target)
        error = jnp.nan_to_num(w[j][None] - values, posinf=0, neginf=0)  # NaN stays in its block
        loss += own.costs[j] * jnp.square(target - values)
        return (errors.at[j].set(error.reshape(-1)), loss), codes

    start = jnp.zeros((len(w), trials * shape[1]), jnp.float32), jnp.zeros(shape, jnp.float32)
    (errors, loss), codes = lax.scan(step, start, jnp.arange(len(w)))
    return errors.reshape(-1, *shape), codes, loss


def _panel(
    scheme: Scheme,
    blocks: jax.Array,
    start: jax.Array,
    w: jax.Array,
    shift: jax.Array,
    own: Factor,
    grid: Grid | None,
) -> Any:
    def rounder(j: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if grid is not None:
            return _on_grid(x, jax.tree.map(lambda a: a[blocks[start + j]][None], grid), scheme)
        kept = encode(x, scheme.element, saturate=False)
        codes = jnp.where(jnp.isinf(x), kept, encode(x, scheme.element))
        return codes, decode(codes, scheme.element)

    errors, codes, _ = _rounded_in_turn(w, shift, own, rounder, 1)
    return errors[:, 0], codes[:, 0]


def _block_with_its_scales(
    scheme: Scheme, tensor: Any, _: jax.Array, w: jax.Array, shift: jax.Array, own: Factor, __: None
) -> Any:
    """Scales come from the weights as they now stand. A search rounds the block under each."""
    current = _as_they_stand(w, shift, own)
    if scheme.scale == "search":
        scales = scale_trials(current, scheme, tensor)
    else:
        scales = choose_scales(current[None], scheme, given=tensor)
    scale = scales.codes[..., 0]
    zero = jnp.broadcast_to(jnp.asarray(scales.zero, jnp.float32), scales.codes.shape)[..., 0]
    grid = Scales(scale, zero, tensor).grid(scheme)
    errors, codes, loss = _rounded_in_turn(
        w, shift, own, lambda _, x: _on_grid(x, grid, scheme), len(scale)
    )
    best = least(loss)

    def chosen(x: jax.Array) -> jax.Array:
        return x[..., best, jnp.arange(len(best))]

    return chosen(errors), (chosen(codes), (chosen(scale), chosen(zero)))


def _fitted_block(
    scheme: Scheme, start: jax.Array, w: jax.Array, shift: jax.Array, own: Factor, outer: Any
) -> Any:
    """As `_block_with_its_scales`, for signed scales, offsets and nested scales."""
    current, shared = (
        _as_they_stand(w, shift, own),
        jax.tree.map(lambda a: a[start // len(w)], outer),
    )
    terms = jax.vmap(lambda ends: fitting.trial(current, ends, shared, scheme))(
        fitting.ends_to_try(scheme)
    )
    errors, codes, loss = _rounded_in_turn(
        w, shift, own, lambda _, x: fitting.rounded(x, terms, scheme), len(terms.step)
    )
    best = least(loss)
    return jax.tree.map(lambda x: x[..., best, jnp.arange(len(best))], (errors, (codes, terms)))


def _as_they_stand(w: jax.Array, shift: jax.Array, own: Factor) -> jax.Array:
    identity = jnp.eye(len(w), dtype=jnp.float32)
    return (w + dot(solve_triangular(identity + own.feedback, identity, lower=True), shift)).T


def _fixed_scales(
    w: jax.Array, costs: jax.Array, scheme: Scheme
) -> tuple[Scales | None, Grid | None]:
    """Scales that rows share, or that span a row, are chosen before any column is rounded.

    The grid is `[blocks, rows]`.
    """
    if scheme.scale_format is None:
        return None, None
    importance = to_blocks(jnp.broadcast_to(costs, w.shape), scheme.block)
    scales = choose_scales(to_blocks(w, scheme.block), scheme, importance=importance)
    tiles = jnp.arange(len(w)) // block_shape(scheme.block, w.shape)[0]
    step, zero = (
        jnp.broadcast_to(each, scales.codes.shape)[tiles, :, 0].T for each in scales.grid(scheme)
    )
    return scales, Grid(step, zero.astype(jnp.float32))


def _on_grid(x: jax.Array, grid: Grid, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    codes = encode_elements(x, grid, scheme)
    return codes, decode_elements(codes, grid, scheme)
