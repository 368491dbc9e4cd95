"""Any optax optimizer, with the moments that survive rounding in a scheme."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from numfmt.optim import moments
from numfmt.optim.moments import EIGHT_BITS, is_moment
from numfmt.optim.restoring import has_stored_moments, restore_state
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import SchemeLike

_LEAST_SIZE = 256


class _Fields(NamedTuple):
    """These fields of an optax state hold the decaying averages of gradients and of squares."""

    first: str | None
    second: str | None


# Rounding errors fade from a decaying average. They add up in a sum (Adagrad, `MultiSteps`),
# ratchet up a maximum (AMSGrad), and swamp a difference (centered RMSProp, AdaBelief). So only the
# states named here are rounded. They go by name, as optax does not export every class.
_ROUNDED = {
    "ScaleByAdamState": _Fields("mu", "nu"),
    "ScaleByRmsState": _Fields(None, "nu"),
    "ScaleByRmsWithCountState": _Fields(None, "nu"),
    "ScaleByLionState": _Fields("mu", None),
    "TraceState": _Fields("trace", None),
}


class QuantizedState(NamedTuple):
    """The state of an optimizer from `quantize_state`.

    Attributes:
      count: the number of steps so far, which seeds the rounding.
      inner: the optimizer's own state, with its moments rounded.
    """

    count: jax.Array  # type: ignore[assignment]
    inner: optax.OptState


def quantize_state(
    optimizer: optax.GradientTransformation, scheme: SchemeLike = EIGHT_BITS, *, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Hold an optimizer's moments in `scheme`; by default in E4M3, at 8.06 bits a value.

    The moments of Adam and its relatives, of RMSProp and of Lion are rounded, and so is momentum.
    All other state stays as it is, as does any array of under 256 values; `state_formats` says
    which is which. Each step decodes the moments, runs the optimizer in float32, and rounds them
    stochastically, so that a slow average still moves.

    Args:
      optimizer: any optax transformation.
      scheme: for the moments.
      seed: for the stochastic rounding.

    Returns:
      An optax transformation. Its updates are float32.

    Raises:
      ValueError: if the scheme is unknown.

    Examples:
      >>> state = quantize_state(optax.adam(1e-3)).init(jnp.ones((64, 1024)))
      >>> round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / (2 * 4 * 64 * 1024), 2)
      0.25
    """
    scheme = get_scheme(scheme)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> QuantizedState:
        rounded = _rounded(inner.init(_widened(params)), scheme, jax.random.key(seed))
        return QuantizedState(jnp.zeros((), jnp.int32), rounded)

    def update(
        updates: optax.Updates,
        state: QuantizedState,
        params: optax.Params | None = None,
        **extra: Any,
    ) -> tuple[optax.Updates, QuantizedState]:
        if has_stored_moments(state):
            target = jax.eval_shape(init, updates if params is None else params)
            state = restore_state(target, state, scheme)
        dense = jax.tree.map(_decoded, state.inner, is_leaf=is_moment)
        updates, dense = inner.update(_widened(updates), dense, _widened(params), **extra)
        key = jax.random.fold_in(jax.random.key(seed), state.count)
        return updates, QuantizedState(state.count + 1, _rounded(dense, scheme, key))

    return optax.GradientTransformationExtraArgs(init, update)


def state_formats(state: optax.OptState) -> dict[str, str]:
    """Say how each array of an optimizer's state is held.

    Args:
      state: a state from `quantize_state`, or any pytree that holds one.

    Returns:
      By path, the name of a rounded array's scheme, or the dtype of one that is left as it is.

    Examples:
      >>> optimizer = quantize_state(optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 8))
      >>> formats = state_formats(optimizer.init(jnp.ones(256)))
      >>> formats["inner/inner_opt_state/0/trace"], formats["inner/acc_grads"]
      ('fp8-256', 'float32')
    """
    formats = {}
    for path, leaf in jax.tree.leaves_with_path(state, is_leaf=is_moment):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if is_moment(leaf):
            formats[name] = leaf.values.scheme.name
        elif hasattr(leaf, "dtype"):
            formats[name] = str(leaf.dtype)
    return formats


def _rounded(state: optax.OptState, scheme: Scheme, key: jax.Array) -> optax.OptState:
    """Round each moment of an optimizer's own state that survives rounding."""
    numbers = itertools.count()

    def round_parameter(*pair: Any) -> list[Any]:
        first, second = (leaf if _is_large_float(leaf) else None for leaf in pair)
        if first is None and second is None:
            return list(pair)
        parameter_key = jax.random.fold_in(key, next(numbers))
        rounded = moments.rounded(first, second, scheme, parameter_key)
        return [old if new is None else new for old, new in zip(pair, rounded, strict=True)]

    def round_transformation(node: Any) -> Any:
        fields = _fields(node)
        if fields is None:
            return node
        structure: Any = jax.tree.structure(getattr(node, str(fields.first or fields.second)))
        missing = [None] * structure.num_leaves
        leaves = [structure.flatten_up_to(getattr(node, f)) if f else missing for f in fields]
        pairs = list(map(round_parameter, *leaves))
        changed = {
            name: structure.unflatten(pair[side] for pair in pairs)
            for side, name in enumerate(fields)
            if name
        }
        return node._replace(**changed)

    return jax.tree.map(round_transformation, state, is_leaf=lambda node: _fields(node) is not None)


def _fields(node: object) -> _Fields | None:
    """Return the fields to round, if `node` is one of the optax states that have any."""
    kind = type(node)
    return _ROUNDED.get(kind.__name__) if kind.__module__.startswith("optax.") else None


def _decoded(leaf: object) -> object:
    return moments.decoded(leaf) if isinstance(leaf, moments.Moment) else leaf


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_large_float(leaf: Any) -> bool:
    return _is_float(leaf) and leaf.size >= _LEAST_SIZE


def _widened(tree: Any) -> Any:
    """Cast each float array that is narrower than float32 to float32."""
    return jax.tree.map(
        lambda a: a.astype(jnp.float32) if _is_float(a) and a.itemsize < 4 else a, tree
    )
