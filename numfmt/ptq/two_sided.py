"""Rounding against a Kronecker product of two Hessians (YAQA; Tseng et al., 2025)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from numfmt.ptq.cholesky import shrinkage
from numfmt.ptq.gptq import DAMPING, or_plainly, solve
from numfmt.ptq.statistics import as_floats, checked_weight
from numfmt.ptq.turns import turns_of
from numfmt.quant import QArray, get_scheme
from numfmt.quant.scheme import SchemeLike


def two_sided(
    w: ArrayLike,
    input_hessian: ArrayLike,
    output_hessian: ArrayLike,
    scheme: SchemeLike,
    *,
    samples: int | None = None,
) -> QArray:
    """Quantizes as `gptq` does, with each error fed back along the outputs too.

    For an error `E`, it lowers the trace of `E.T @ output_hessian @ E @ input_hessian`. With a
    diagonal output Hessian, or one that is not usable, it is `gptq`.

    Args:
      w: the weights, of `[out, in]`.
      input_hessian: `X.T @ X`, for the layer's inputs.
      output_hessian: `G.T @ G`, for the loss's gradients at its outputs.
      scheme: any scheme, or its name.
      samples: the rows of `X` and `G`. It sets how far each is trusted; without it, damping is 1%.

    Returns:
      A `QArray` of `[out, in]`.

    Raises:
      ValueError: unless the Hessians are `[in, in]` and `[out, out]`, and `samples` is positive.

    Examples:
      >>> w, x, g = jax.random.normal(jax.random.key(0), (3, 32, 32))
      >>> two_sided(w, x.T @ x, g.T @ g, "int8", samples=32).shape
      (32, 32)
    """
    w = checked_weight(w, input_hessian)
    scheme = get_scheme(scheme)
    if jnp.shape(output_hessian) != (len(w),) * 2:
        raise ValueError(
            f"a weight of {w.shape} has an output Hessian of {(len(w),) * 2}, "
            f"not {jnp.shape(output_hessian)}"
        )
    if samples is not None and not isinstance(samples, jax.core.Tracer) and not samples >= 1:
        raise ValueError(f"samples is a count of 1 or more, not {samples}")

    def damping_of(hessian: jax.Array) -> jax.Array | float:
        return DAMPING if samples is None else shrinkage(hessian, samples)

    inputs = as_floats(input_hessian)
    outputs = as_floats(output_hessian)
    turns = turns_of(w, outputs, damping_of(outputs))
    q, damping = solve(w, inputs, scheme, damping_of(inputs), outputs=turns)
    return or_plainly(w, q, damping)
