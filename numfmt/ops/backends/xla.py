"""The pure-JAX back end, which is the reference and runs wherever no kernel does.

Its one setting says whether it runs on a CPU.
"""

import functools
from typing import Any

import jax
from jax import lax

from numfmt.lossless import Compressed
from numfmt.ops import lossless_xla, scaled, xla
from numfmt.ops.choice import Backend, Choice, Problem
from numfmt.ops.layouts import words
from numfmt.ops.layouts.unpacked import Stored, Unpacked, interchanged
from numfmt.ops.layouts.words import Words
from numfmt.quant import QArray, Scheme, platforms
from numfmt.quant.sharding import is_sharded


def linear(x: jax.Array, w: Any, outputs: int) -> jax.Array:
    """Compute `x @ w` in float32, for any layout, in a form that JAX can transpose."""
    on_cpu = functools.partial(_tiled, outputs=outputs, cpu=True)
    elsewhere = functools.partial(_tiled, outputs=outputs, cpu=False)
    return platforms.on_platforms(x, w, cpu=on_cpu, default=elsewhere)


def _tiled(x: jax.Array, w: Any, outputs: int, cpu: bool) -> jax.Array:
    if isinstance(w, Compressed):
        return lossless_xla.tiled_product(x, w, cpu)
    return xla.tiled_product(x, _readable(w, cpu), outputs, cpu)


def _choose(problem: Problem, asked: bool) -> Choice:
    reason = "asked for" if asked else "this platform has no kernels"
    return Choice("xla", reason, problem.platform == "cpu")


def _lay_out(w: Any, _: bool) -> Any:
    return words.of(w) if isinstance(w, Unpacked) else w


def _readable(w: Any, cpu: bool) -> Any:
    """Lay out a stored weight, except on one accelerator, where a copy would break the memory
    bound.
    """
    whole = isinstance(w, Stored) and (cpu or is_sharded(w))
    return words.of(interchanged(w, w.outputs)) if whole else w


def _multiply(x: jax.Array, w: Any, cpu: bool) -> jax.Array:
    # Tied to x, the decoding cannot be moved out of a loop, which would store every weight.
    x, w = lax.optimization_barrier((x, _readable(w, cpu)))
    if isinstance(w, Words | Compressed):
        forms = xla if isinstance(w, Words) else lossless_xla
        return forms.product(x, w, cpu).astype(x.dtype)
    return xla.tiled_product(x, w, w.outputs, cpu, x.dtype)


def _takes_quantized(scheme: Scheme, problem: Problem) -> bool:
    w = problem.w
    inputs = problem.shape[1]
    if problem.platform == "cpu" or not isinstance(w, QArray):
        return False
    return scaled.fit_tensor_cores(scheme, w.scheme, inputs, problem.platform)


XLA = Backend(
    "xla",
    platforms.PLATFORMS,
    choose=_choose,
    lay_out=_lay_out,
    multiply=_multiply,
    layouts=(object,),
    takes_quantized=_takes_quantized,
    multiply_quantized=scaled.tensor_core_product,
)
