"""GPTQ (Frantar et al., 2022): round one column at a time, and let the rest make up for it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from numfmt.formats import Format, decode, encode
from numfmt.formats.packing import pad_axis
from numfmt.ptq import trials
from numfmt.ptq.cholesky import Factor, factored
from numfmt.ptq.statistics import as_floats, checked_weight, dot, least
from numfmt.ptq.trials import Grids
from numfmt.ptq.triangular import forward_solve
from numfmt.ptq.turns import Turns, in_turns
from numfmt.quant import QArray, Scheme, fitting, get_scheme, qarray, quantize
from numfmt.quant.blocks import block_shape, to_blocks
from numfmt.quant.conversion import with_scales
from numfmt.quant.elements import Grid, decode_elements, encode_elements
from numfmt.quant.kernel_choice import kernel_or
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
    """Quantizes `w`, of `[out, in]`, for the least error in `X @ w.T`, given `hessian = X.T @ X`.

    With no usable Hessian, the result is `quantize(w, scheme)`, with a warning.

    Args:
      w: the weights.
      hessian: that of the inputs, such as `Statistics` gathers.
      scheme: any scheme. With `scale="search"`, each block takes the scale of least output error.
      damping: this share of the Hessian's mean diagonal is added to it; more, if Cholesky fails.
      act_order: whether the most active inputs go first. Blocks stay whole either way.

    Returns:
      A `QArray` of `[out, in]`.

    Raises:
      ValueError: unless the Hessian is `[in, in]`, and the damping finite and not negative.

    Examples:
      >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
      >>> def error(q):
      ...     return jnp.linalg.norm(x @ (np.asarray(q) - w).T)
      >>> bool(error(gptq(w, x.T @ x, "int4")) < error(quantize(w, "int4")))
      True
    """
    check_damping(damping)
    w = checked_weight(w, hessian)
    q, used = solve(w, as_floats(hessian), get_scheme(scheme), damping, act_order)
    return or_plainly(w, q, used)


def check_damping(damping: Any) -> None:
    if not isinstance(damping, jax.core.Tracer) and not 0 <= damping < np.inf:
        raise ValueError(f"damping is a finite share of 0 or more, not {damping}")


def or_plainly(w: jax.Array, q: QArray, damping: jax.Array) -> QArray:
    """Gives `q`; or if `solve` found no usable Hessian, the nearest values and a warning."""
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
    """Gives the weights, and the damping that was needed. `outputs` feeds errors along rows too."""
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
    has_blocks = scheme.scale_format is not None and isinstance(scheme.block, int)
    panel = block_shape(scheme.block, w.shape)[1] if has_blocks else min(_PANEL, w.shape[1])
    problem = _problem(w, hessian, damping, panel, has_blocks, act_order, outputs)
    if is_fitted(scheme):
        q = _with_fitted_scales(w, problem, scheme)
    elif has_blocks:
        q = _with_block_scales(w, problem, scheme)
    else:
        q = _with_fixed_scales(w, problem, scheme)
    return q, problem.factor.damping


class _Problem(NamedTuple):
    """A matrix, padded to whole panels, with its columns in the order in which they are rounded.

    Attributes:
      columns: `[in, out]`.
      factor: that of the Hessian, in the same order.
      panel: how many columns are rounded between updates of all the rest.
      order: for each place, the column that is there.
      place: for each column, its place.
      outputs: the turns of the rows, for two-sided rounding.
    """

    columns: jax.Array
    factor: Factor
    panel: int
    order: jax.Array
    place: jax.Array
    outputs: Turns | None

    def solved(self, round_panel: Callable[..., Any], by_row: Any = None) -> Any:
        """Gives each panel's results. `round_panel` also gets `by_row`, which has rows last."""

        def some_rows(columns: jax.Array, by_row: Any) -> Any:
            return _sweep(columns, self.factor, self.panel, lambda *a: round_panel(*a, by_row))

        if self.outputs is None:
            return some_rows(self.columns, by_row)[1]
        return in_turns(some_rows, self.columns, by_row, self.outputs)

    def codes_in_place(self, codes: jax.Array) -> jax.Array:
        """Gives `[out, in]`, from the codes of each panel."""
        return codes.reshape(-1, codes.shape[-1])[self.place].T

    def panels_in_place(self, by_panel: jax.Array) -> jax.Array:
        """Gives `[out, blocks]`, from one figure for each panel and row."""
        return by_panel[self.place[:: self.panel] // self.panel].T


def _problem(
    w: jax.Array,
    hessian: jax.Array,
    damping: float,
    panel: int,
    keeps_panels: bool,
    act_order: bool,
    outputs: Turns | None,
) -> _Problem:
    width = w.shape[1]
    activity = pad_axis(jnp.diag(hessian), panel)
    order = jnp.arange(len(activity))
    if act_order:
        order = _order(activity, panel if keeps_panels else 1)
    padded = pad_axis(pad_axis(hessian, panel, 0), panel)
    # A padding column gets a pivot of its own, or Cholesky would fail.
    padded += jnp.diag(jnp.where(jnp.arange(len(activity)) < width, 0, activity.max()))
    factor = factored(padded[order][:, order], damping, jnp.diag(hessian).mean())
    columns = pad_axis(w, panel).T[order]
    return _Problem(columns, factor, panel, order, jnp.argsort(order)[:width], outputs)


def _with_fitted_scales(w: jax.Array, problem: _Problem, scheme: Scheme) -> QArray:
    outer = fitting.outer_terms(to_blocks(w, scheme.block), scheme)
    blocks = problem.order[:: problem.panel] // problem.panel
    in_order = jax.tree.map(lambda each: each.T[blocks], outer)
    codes, terms = problem.solved(functools.partial(_fitted_block, scheme), in_order)
    terms = jax.tree.map(problem.panels_in_place, terms)
    return fitting.assembled(problem.codes_in_place(codes), terms, outer, scheme)


def _with_block_scales(w: jax.Array, problem: _Problem, scheme: Scheme) -> QArray:
    tensor = tensor_scale_for(w, scheme)
    codes, per_block = problem.solved(functools.partial(_block_with_its_scales, scheme, tensor))
    scale, zero = (problem.panels_in_place(each)[..., None] for each in per_block)
    return with_scales(problem.codes_in_place(codes), Scales(scale, zero, tensor), scheme)


def _with_fixed_scales(w: jax.Array, problem: _Problem, scheme: Scheme) -> QArray:
    scales, grid = _fixed_scales(w, problem.factor.costs[problem.place], scheme)
    blocks = problem.order // block_shape(scheme.block, w.shape)[1]
    codes = problem.codes_in_place(problem.solved(functools.partial(_panel, scheme, blocks), grid))
    if scales is None:
        return qarray.assemble(codes, None, None, None, scheme, (-1,))
    return with_scales(codes, scales, scheme)


def _order(activity: jax.Array, block: int) -> jax.Array:
    """Puts the most active blocks first, and within each the most active columns."""
    by_block = activity.reshape(-1, block)
    columns = jnp.argsort(-by_block, 1) + block * jnp.arange(len(by_block))[:, None]
    return columns[jnp.argsort(-by_block.sum(1))].reshape(-1)


def _sweep(columns: jax.Array, factor: Factor, panel: int, solver: Any) -> Any:
    """Goes panel by panel, so that nearly all the arithmetic is in one product for each."""

    def step(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        def part(x: jax.Array, axis: int = 0) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, panel, axis)

        incoming = part(factor.feedback, 1)
        own = factor._replace(feedback=part(incoming).T, costs=part(factor.costs))
        error, result = solver(start, part(columns), dot(incoming.T, errors), own)
        return lax.dynamic_update_slice_in_dim(errors, error, start, 0), result

    return lax.scan(step, jnp.zeros_like(columns), jnp.arange(0, len(columns), panel))


def _rounded_in_turn(
    w: jax.Array, shift: jax.Array, own: Factor, rounder: Rounder, count: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives errors and codes of `[panel, count, out]`, and each trial's error in each row."""
    shape = count, w.shape[1]

    def step(state: tuple[jax.Array, jax.Array], j: jax.Array) -> tuple[tuple, jax.Array]:
        errors, loss = state
        target = (w[j] + shift[j])[None] + dot(own.feedback[j], errors).reshape(shape)
        codes, values = rounder(j, target)
        error = _error(w[j][None], values)
        loss += own.costs[j] * jnp.square(target - values)
        return (errors.at[j].set(error.reshape(-1)), loss), codes

    start = jnp.zeros((len(w), count * shape[1]), jnp.float32), jnp.zeros(shape, jnp.float32)
    (errors, loss), codes = lax.scan(step, start, jnp.arange(len(w)))
    return errors.reshape(-1, *shape), codes, loss


def _error(w: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.nan_to_num(w - values, posinf=0, neginf=0)  # NaN stays in its block


def _on_best_grid(
    w: jax.Array,
    shift: jax.Array,
    own: Factor,
    grids: Grids,
    rounded: Callable[[jax.Array, Grids], tuple[jax.Array, jax.Array]],
    element: Format,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Rounds a block on each grid. Gives the errors, codes and number of each row's best."""

    def in_jax(w: jax.Array, shift: jax.Array, own: Factor, grids: Grids) -> tuple:
        errors, codes, loss = _rounded_in_turn(
            w, shift, own, lambda _, x: rounded(x, grids), len(grids.step)
        )
        best = least(loss).astype(jnp.int32)
        return *_of_trial(best, (errors, codes)), best

    def native(w: jax.Array, shift: jax.Array, own: Factor, grids: Grids) -> tuple:
        best, targets = trials.best_trial(w, shift, own, grids, element)
        codes, values = rounded(targets, _of_trial(best, grids))
        return _error(w, values), codes, best

    if not trials.takes(element):
        return in_jax(w, shift, own, grids)
    return kernel_or(native, in_jax, w, shift, own, grids)


def _of_trial(best: jax.Array, tree: Any) -> Any:
    """Takes each row's own trial from arrays of `[..., trials, out]`. Scalars stay as they are."""
    rows = jnp.arange(len(best))
    return jax.tree.map(lambda x: x[..., best, rows] if jnp.ndim(x) else x, tree)


def _panel(
    scheme: Scheme,
    blocks: jax.Array,
    start: jax.Array,
    w: jax.Array,
    shift: jax.Array,
    own: Factor,
    grid: Grid | None,
) -> Any:
    """Rounds one panel on a grid that is already chosen, or on none."""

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
    """Rounds one block, under scales for its weights as they now stand. A search tries several."""
    current = _as_they_stand(w, shift, own)
    if scheme.scale == "search":
        scales = scale_trials(current, scheme, tensor)
    else:
        scales = choose_scales(current[None], scheme, given=tensor)
    scale = scales.codes[..., 0]
    zero = jnp.broadcast_to(jnp.asarray(scales.zero, jnp.float32), scales.codes.shape)[..., 0]
    grids = Grids(*Scales(scale, zero, tensor).grid(scheme), 0)

    def rounded(x: jax.Array, grids: Grids) -> tuple[jax.Array, jax.Array]:
        return _on_grid(x, Grid(grids.step, grids.zero), scheme)

    errors, codes, best = _on_best_grid(w, shift, own, grids, rounded, scheme.element)
    return errors, (codes, _of_trial(best, (scale, zero)))


def _fitted_block(
    scheme: Scheme, start: jax.Array, w: jax.Array, shift: jax.Array, own: Factor, outer: Any
) -> Any:
    """Rounds one block whose scheme has signed scales, offsets or nested scales."""
    current = _as_they_stand(w, shift, own)
    shared = jax.tree.map(lambda a: a[start // len(w)], outer)
    trial = jax.vmap(lambda ends: fitting.trial(current, ends, shared, scheme))
    terms = trial(fitting.ends_to_try(scheme))
    grids = Grids(terms.step, scheme.implied_zero, terms.offset)

    def rounded(x: jax.Array, grids: Grids) -> tuple[jax.Array, jax.Array]:
        return fitting.rounded(x, fitting.Terms(grids.step, grids.offset), scheme)

    errors, codes, best = _on_best_grid(w, shift, own, grids, rounded, scheme.element)
    return errors, (codes, _of_trial(best, terms))


def _as_they_stand(w: jax.Array, shift: jax.Array, own: Factor) -> jax.Array:
    """Gives a block's weights as `[out, panel]`, once they make up for the blocks before."""
    identity = jnp.eye(len(w), dtype=jnp.float32)
    return (w + forward_solve(identity + own.feedback.T, shift)).T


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
