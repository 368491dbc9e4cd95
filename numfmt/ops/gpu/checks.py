"""A kernel's default settings against its reference, on small operands."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from numfmt.ops.gpu import tuning_record
from numfmt.ops.gpu.kernel import CardProduct, Kernel, mismatch
from pallas_kernels import architectures


class Checked(NamedTuple):
    """The worst `mismatch`, and the share of results that have the predicted bits, or None."""

    error: float
    as_predicted: float | None


def check(kernel: Kernel, interpret: bool = False, product: CardProduct | None = None) -> Checked:
    """Check a kernel. With a model of the card's `product`, also compare it with its prediction.

    Raises:
      ValueError: if it cannot run, or is off by more than its tolerance. The prediction has no say.
    """
    if obstacle := None if interpret else tuning_record.why_no_kernels():
        raise ValueError(obstacle)
    errors, matches = [], []
    for shape in kernel.checked_shapes():
        config = kernel.default(shape, architectures.target(interpret))
        x, w = kernel.operands(shape, jax.random.key(0))
        laid_out = jax.jit(kernel.laid_out, static_argnums=1)(w, config)
        run = functools.partial(kernel.run, config=config, interpret=interpret)
        actual = jax.jit(run)(x, laid_out)
        errors.append(mismatch(actual, kernel.reference(x, w)))
        if not errors[-1] <= kernel.tolerance:
            raise ValueError(f"wrong result: off by {errors[-1]:.2g}")
        predicted = None if product is None else kernel.predicted(x, laid_out, config, product)
        if predicted is not None:
            matches.append(np.ravel(actual.view(np.uint16) == predicted.view(np.uint16)))
    return Checked(max(errors), float(np.concatenate(matches).mean()) if matches else None)
