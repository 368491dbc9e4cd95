"""The CPU kernels of `numfmt.native`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats import IntFormat
from numfmt.lossless import Compressed
from numfmt.native import library
from numfmt.native import panels as kernels
from numfmt.native.launch import vmapped_by_rows
from numfmt.native.panels import STEP
from numfmt.ops.choice import Backend, Choice, Problem
from numfmt.ops.layouts import lossless_panels, panels
from numfmt.ops.layouts.lossless_panels import LosslessPanels
from numfmt.ops.layouts.panels import Panels
from numfmt.ops.layouts.unpacked import Unpacked, from_compressed, interchanged
from numfmt.quant import QArray, Scheme
from numfmt.quant.decoding import stored_scale
from numfmt.quant.platforms import is_traced
from numfmt.quant.scheme import Block
from numfmt.quant.storage import from_stored

_LAYOUTS = Panels, LosslessPanels


def _choose(problem: Problem, asked: bool) -> Choice | str:
    w = problem.w
    obstacle = library.why_not(warn=problem.likely and not asked)
    if obstacle:
        return obstacle
    if not (asked or problem.preparing or isinstance(w, (QArray, *_LAYOUTS))):
        return "the weight was not prepared for the native kernels; pass prepare(w)"
    if isinstance(w, Compressed) and not lossless_panels.fits(w):
        return "the padded matrix would have 2^32 weights or more"
    return Choice("native", f"this CPU runs the {library.library().instruction_set} kernels")


def _lay_out(w: Unpacked | Compressed, _: None) -> Panels | LosslessPanels:
    lanes = library.library().lanes
    if isinstance(w, Unpacked):
        return panels.of(w, lanes)
    if w.layout == "raw":
        return panels.of(from_compressed(w), lanes)
    return lossless_panels.of(w, lanes)


def _shrink(layout: Any, w: Any) -> Any:
    """Give a tiered weight its small form. That size depends on the data, so it is not traced."""
    tiered = isinstance(w, Compressed) and w.layout == "tiered"
    return lossless_panels.in_tiers(layout, w) if tiered and not is_traced(layout) else layout


def _multiply(x: jax.Array, w: Panels | LosslessPanels, _: None) -> jax.Array:
    taken = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
    return _product((taken, None), w, 0).astype(x.dtype)


def _takes_quantized(scheme: Scheme, problem: Problem) -> bool:
    def whole_steps(block: Block) -> bool:
        return isinstance(block, str) or (isinstance(block, int) and block % STEP == 0)

    if scheme.element != IntFormat(8) or not scheme.symmetric or scheme.two_level:
        return False
    weights = getattr(problem.w, "scheme", scheme).block
    return isinstance(scheme.block, str) or (whole_steps(scheme.block) and whole_steps(weights))


def _multiply_quantized(x: QArray, w: Panels | LosslessPanels) -> jax.Array:
    assert x.scale is not None
    codes = x.codes
    scale = x.scale if x.scale.dtype == jnp.float32 else from_stored(x, stored_scale(x))
    scale = jnp.broadcast_to(scale, (*x.shape[:-1], scale.shape[-1]))
    rows = codes.reshape(-1, codes.shape[-1]), scale.reshape(-1, scale.shape[-1])
    block = x.scheme.block if isinstance(x.scheme.block, int) else 0
    product = vmapped_by_rows(functools.partial(_product, x_block=block))
    return product(rows, w).reshape(*x.shape[:-1], -1)


def _product(
    rows: tuple[jax.Array, jax.Array | None], w: Panels | LosslessPanels, x_block: int
) -> jax.Array:
    """Run the kernel. `rows` holds the activations and, if they are INT8, their scales."""
    lanes = library.library().lanes
    if w.lanes != lanes:  # It was prepared on another kind of CPU.
        w = _lay_out(interchanged(w, w.outputs), None)
        assert w.lanes == lanes
    x, weight, settings = w.operands(rows[0])
    settings = settings._replace(x_block_steps=x_block // STEP or settings.steps)
    return kernels.matmul(x, rows[1], weight, settings, w.outputs)


NATIVE = Backend(
    "native",
    platforms=("cpu",),
    choose=_choose,
    lay_out=_lay_out,
    multiply=_multiply,
    layouts=_LAYOUTS,
    partial_sums=jnp.float32,
    shrink=_shrink,
    takes_quantized=_takes_quantized,
    multiply_quantized=_multiply_quantized,
)
