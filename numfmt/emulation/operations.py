"""One operation of a jaxpr in a given arithmetic, by the kind of its primitive."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxprs_in_params

from numfmt.emulation import accumulating, arithmetic
from numfmt.emulation.arithmetic import Arithmetic
from numfmt.formats import Format, get_format
from numfmt.formats.widening import from_float32, widen
from numfmt.quant import platforms
from numfmt.tracing.interpreting import defined_in
from numfmt.tracing.rewriting import bound

# These only move or choose values, so their results need no rounding.
MOVES = {
    "all_gather", "all_gather_invariant", "all_to_all", "approx_top_k", "argmax", "argmin",
    "broadcast_in_dim", "clamp", "concatenate", "copy", "cummax", "cummin", "device_put",
    "dynamic_slice", "dynamic_update_slice", "empty", "empty2", "gather", "max", "min", "name",
    "numfmt_differentiated_as", "optimization_barrier", "pad", "pbroadcast", "pmax", "pmin",
    "ppermute", "pvary", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min",
    "reshape", "reshard", "rev", "scatter", "scatter-max", "scatter-min", "select_and_gather_add",
    "select_n", "sharding_constraint", "slice", "sort", "split", "squeeze", "stack", "stage",
    "stop_gradient", "tile", "top_k", "transpose", "unstack",
}  # fmt: skip
# These give one value for each of their operands' values. XLA computes it, and it is then rounded.
_FUNCTIONS = {
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bessel_i0e", "bessel_i1e",
    "bitcast_convert_type", "cbrt", "ceil", "convert_element_type", "cos", "cosh", "digamma", "erf",
    "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "igamma", "igamma_grad_a", "igammac",
    "integer_pow", "iota", "lgamma", "log", "log1p", "log2", "logistic", "neg", "one_minus_square",
    "polygamma", "pow", "reduce_precision", "regularized_incomplete_beta", "rem", "rng_uniform",
    "round", "rsqrt", "sign", "sin", "sinh", "tan", "tanh", "zeta",
}  # fmt: skip
# These combine many values. Without an accumulator, XLA does that in float32.
_REDUCTIONS = {
    "conv_general_dilated", "cumlogsumexp", "cumprod", "cumsum", "dot_general", "psum",
    "psum_invariant", "ragged_dot_general", "reduce_prod", "reduce_scatter", "reduce_sum",
    "reduce_window_sum", "scatter-add", "scatter-mul", "scatter-sub", "select_and_scatter_add",
}  # fmt: skip
# Jitted functions that build floats from bits, by kind. Rounding their steps would break them.
_ON_BITS = {
    "random": (str(Path(jax.__file__).parent / "_src" / "random"),),
    "quantize": tuple(str(Path(__file__).parents[1] / name) for name in ("formats", "quant")),
}


class Outcome(NamedTuple):
    """An operation's result in float32, after its rounding and before."""

    rounded: jax.Array
    unrounded: jax.Array


def kind_of(eqn: Any) -> str:
    """Name an operation as rules do: mostly by its primitive."""
    name = eqn.primitive.name
    if name == "integer_pow":
        return {2: "mul", -1: "div"}.get(eqn.params["y"], name)
    if name == "jit":
        source = defined_in(eqn.params["jaxpr"])
        return next((kind for kind, at in _ON_BITS.items() if any(p in source for p in at)), name)
    return {"add_any": "add", "square": "mul"}.get(name, name)


def is_one_operation(eqn: Any) -> bool:
    """Say whether a call runs as it is, and has only its result rounded."""
    return kind_of(eqn) in _ON_BITS


def is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def computes(eqn: Any) -> bool:
    """Say whether an equation may make new floating-point values, in its results or within it."""
    if eqn.primitive.name in MOVES:
        return False
    if is_one_operation(eqn):  # Codes and scales are left as they are.
        return [is_float(var.aval) for var in eqn.outvars] == [True]
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return any(is_float(var.aval) for var in eqn.outvars) or any(map(computes, inner))


def apply(
    eqn: Any, operands: list[Any], using: Arithmetic, inputs: Format, seed: jax.Array | None
) -> Outcome:
    """Compute an equation that has one result. A tensor core takes operands in the format `inputs`.

    Raises:
      ValueError: if it cannot be emulated, with the reason.
    """
    name = eqn.primitive.name
    kind = kind_of(eqn)
    if kind not in (*arithmetic.OPERATIONS, *_FUNCTIONS, *_REDUCTIONS, *_ON_BITS):
        raise ValueError("its steps are hidden inside one primitive")
    variables = *eqn.invars, *eqn.outvars
    if any(is_float(var.aval) and var.aval.dtype.kind == "c" for var in variables):
        raise ValueError("its values are complex")
    if name in ("bitcast_convert_type", "convert_element_type", "jit"):
        return _rounded(using, _converted(eqn, operands), seed)

    pairs = zip(operands, eqn.invars, strict=True)
    values = [widen(jnp.asarray(x)) if is_float(var.aval) else x for x, var in pairs]
    if kind in arithmetic.OPERATIONS:
        if name in ("square", "integer_pow"):
            values = [values[0] if kind == "mul" else jnp.float32(1), values[0]]
        return _correctly_rounded(kind, values, using, seed)
    if name in ("scatter-add", "scatter-sub"):
        return _scattered(eqn, values, using, seed)
    in_float32 = _in_float32(eqn)(*values)
    if name in _FUNCTIONS or using.accumulator is None:
        return _rounded(using, in_float32, seed)
    total = accumulating.accumulated(eqn, values, using, inputs, seed)
    return Outcome(_rounded(using, total, seed).rounded, in_float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def unfused(function: Callable[..., Any], settings: tuple, *arrays: Any) -> Any:
    """Call a jitted `function(*settings, *arrays)`, and keep XLA from fusing it with others.

    A rounding has many steps. LLVM takes exponential time over a long fused chain of them.
    """

    def as_call() -> Any:  # On a CPU, jax 0.10.2 fuses through a barrier.
        return set_xla_metadata(function(*settings, *arrays), inlineable="false")

    def behind_barrier() -> Any:
        return lax.optimization_barrier(function(*settings, *arrays))

    return platforms.on_platforms(cpu=as_call, default=behind_barrier)


def as_declared(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Give a rounded result the type that the program declares, which may round it once more."""
    if dtype.itemsize < 4:  # XLA may drop a conversion to a narrower type and back
        x = _rounded(Arithmetic(get_format(dtype)), x, None).rounded
    return from_float32(x, dtype)


def _rounded(using: Arithmetic, x: jax.Array, seed: jax.Array | None) -> Outcome:
    return Outcome(unfused(arithmetic.round_values, (using,), x, seed), x)


def _correctly_rounded(
    operation: str, values: list[jax.Array], using: Arithmetic, seed: jax.Array | None
) -> Outcome:
    return Outcome(*unfused(arithmetic.compute_both, (using, operation), seed, *values))


def _converted(eqn: Any, operands: list[Any]) -> jax.Array:
    """Return the float32 result of a conversion or a call. A wide integer is rounded only once."""
    if eqn.primitive.name != "convert_element_type":
        return widen(bound(eqn, operands)[0])
    x = widen(jnp.asarray(operands[0]))
    dtype = eqn.outvars[0].aval.dtype
    return widen(as_declared(x, dtype)) if dtype.itemsize < 4 else x


def _scattered(eqn: Any, values: list[Any], using: Arithmetic, seed: jax.Array | None) -> Outcome:
    """Place the updates among zeros, and add that array. Updates to one place are summed first."""
    operand, indices, updates = values
    is_unique = eqn.params["unique_indices"] or np.prod(indices.shape[:-1]) <= 1
    if using.accumulator is not None and not is_unique:
        raise ValueError("its updates may meet, and XLA fixes no order for an accumulator")
    changes = _in_float32(eqn)(jnp.full_like(operand, -0.0), indices, updates)
    return _correctly_rounded("add", [operand, changes], using, seed)


def _in_float32(eqn: Any) -> Callable[..., jax.Array]:
    """Return an equation as a function of float32 operands, at the highest precision."""
    params = dict(eqn.params)
    for name in params.keys() & {"dtype", "preferred_element_type"}:
        params[name] = np.dtype(np.float32)
    if "precision" in params:
        params["precision"] = lax.Precision.HIGHEST, lax.Precision.HIGHEST
    return lambda *values: bound(eqn.replace(params=params), values)[0]
