"""Running the passes on one matrix, and measuring what its rounding costs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration.protocol import Layers, Pass
from numfmt.ops.activations import rounded_inputs
from numfmt.ptq.smoothquant import static_scale
from numfmt.ptq.statistics import dot, output_power
from numfmt.quant import QArray, dequantize, qarray, quantize


class Rounded(NamedTuple):
    """One matrix in its codes.

    Attributes:
      q: `[outputs, inputs]`, with any rotation.
      powers: `[2, outputs]`: the power of each output, and that of its error.
      note: what the rounding fell back to, or None.
      input_scale: the static scale of its inputs, or None.
      input_error: the squared error that rounding an input row adds to the outputs.
    """

    q: QArray
    powers: np.ndarray
    note: str | None
    input_scale: float | None
    input_error: float


def alternatives(layers: Layers, passes: Sequence[Pass], may_rotate: bool = True) -> list[Layers]:
    """Applies every pass but the rounding one, and gives the forms in which to round the layers."""
    forms = [layers]
    for each in passes:
        if each.needs.rounding is None:
            forms = [result for form in forms for result in _results(each, form)]
            forms = [form for form in forms if may_rotate or form.rotation == 1]
            if not forms:
                raise ValueError(f"{each} left no form of these layers that can be stored")
            if any(form.quantized is not None for form in forms):
                raise ValueError(f"{each} rounds the weights, so its needs must set `rounding`")
    return forms


def rounded(layers: Layers, passes: Sequence[Pass], static: bool = False) -> Rounded:
    """Applies the rounding pass to one of `alternatives`. With none, the codes are the nearest."""
    rounding = next((each for each in passes if each.needs.rounding is not None), None)
    if rounding is None:
        done = layers.rounded(quantize(layers.w, layers.scheme))
    else:
        done, *others = _results(rounding, layers)
        if others or done.quantized is None or done.quantized.shape != layers.w.shape:
            raise ValueError(
                f"{rounding} must return layers.rounded(q), with q of {layers.w.shape}"
            )
    assert done.quantized is not None
    powers = np.asarray(_powers(done.w, done.quantized, done.statistics.hessian))
    scale, input_error = None, 0.0
    if static and done.activations is not None:
        scale = static_scale(done.statistics, done.activations)
    if done.activations is not None and done.sample is not None:
        errors = rounded_inputs(done.sample, done.activations, scale) - done.sample
        input_error = float(jnp.square(dot(errors, done.w.T)).sum(1).mean())
    q = qarray.with_rotation(done.quantized, done.rotation) if done.rotation > 1 else done.quantized
    return Rounded(q, powers, done.note, None if scale is None else float(scale), input_error)


def best_rounding(layers: Layers, passes: Sequence[Pass]) -> Rounded:
    """Applies all the passes to a matrix that stands alone, and whose inputs are not rounded."""
    results = [rounded(form, passes) for form in alternatives(layers, passes)]
    return results[least([result.powers[1].sum() for result in results])]


def least(errors: Sequence[float]) -> int:
    """Gives the place of the least error. The first wins a tie, and NaN never wins."""
    return int(np.nan_to_num(errors, nan=np.inf).argmin())


def _results(each: Pass, layers: Layers) -> list[Layers]:
    returned = each.apply(layers)
    results = [returned] if isinstance(returned, Layers) else returned
    if not isinstance(results, list | tuple) or not all(isinstance(r, Layers) for r in results):
        raise TypeError(f"{each}.apply must return Layers, or a list of them; not {returned!r}")
    for result in results:
        if result.w.shape != layers.w.shape:
            raise ValueError(f"{each} changed weights of {layers.w.shape} to {result.w.shape}")
    return [*results]


@jax.jit
def _powers(w: jax.Array, q: QArray, hessian: jax.Array) -> jax.Array:
    return jnp.stack([output_power(each, hessian) for each in (w, dequantize(q) - w)])
