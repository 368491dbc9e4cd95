"""`matmul`: shapes, batching and gradients around the forms that do the work."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from numfmt.lossless import Compressed
from numfmt.ops import lossless_tiles, lossless_xla, scaled, tiles, xla
from numfmt.ops.choice import Choice, Implementation, choose
from numfmt.ops.lossless_tiles import LosslessTiles
from numfmt.ops.prepared import AnyLayout, Prepared, Weight, check_weight, prepare
from numfmt.ops.tiles import Tiles
from numfmt.ops.words import Words
from numfmt.quant import QArray, dequantize
from numfmt.quant.sharding import partitioned, spec_of

_LINEAR_FORMS: dict[type, Any] = {
    Words: xla.tiled_product,
    Tiles: tiles.xla_product,
    Compressed: lossless_xla.tiled_product,
    LosslessTiles: lossless_tiles.xla_product,
}
_FASTEST_FORMS: dict[type, Any] = _LINEAR_FORMS | {
    Words: xla.product,
    Compressed: lossless_xla.product,
}


def matmul(
    x: ArrayLike | QArray, w: Weight | Prepared, implementation: Implementation | None = None
) -> jax.Array:
    """`x @ dequantize(w)`, straight from the packed bytes.

    Shapes follow `jnp.matmul`. The sum is accumulated in float32 and returned in `x`'s dtype, or
    in float32 if `x` is quantized. Gradients flow to `x`; the weight is a constant.

    Args:
      x: activations, dense or quantized. On an accelerator, quantized ones reach the 8-bit tensor
        cores if both operands are FP8, or both INT8, and `w` is not prepared.
      w: a lossless weight, or one whose blocks run along the contracted axis; best prepared.
      implementation: `"xla"`, `"pallas"`, `"interpret"` (the kernel on the CPU interpreter), or
        None for the best admitted one. A named one that cannot run raises and says why.

    Examples:
      >>> import numfmt as nf
      >>> w = nf.quantize(jnp.full((8, 32), 3.0), "mxfp4")  # [out, in]
      >>> float(matmul(jnp.ones(32), prepare(w.T))[0])
      96.0
    """
    if implementation in (None, "xla") and scaled.is_native(x, w):
        assert isinstance(x, QArray) and isinstance(w, QArray)
        _choose(jax.eval_shape(dequantize, x), w, "xla")  # checks the shapes
        return scaled.native_product(x, w)
    x = dequantize(x) if isinstance(x, QArray) else jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"activations must be floats or a QArray, not {x.dtype}")
    choice = _choose(x, w, implementation)
    if 0 in x.shape + w.shape:
        operands = (jax.ShapeDtypeStruct(a.shape, x.dtype) for a in (x, w))
        return jnp.zeros_like(jax.eval_shape(jnp.matmul, *operands))
    prepared = prepare(w, choice.implementation)
    rows, layout = spec_of(x)[:-1], prepared._layout
    columns = spec_of(layout.column_scale)[-1] if isinstance(layout, Words) else None
    spec = [*rows, None if columns in rows else columns] if len(w.shape) > 1 else rows
    return partitioned(lambda x, w: _matmul(x, w, choice), spec, x, prepared)


def choose_implementation(x: ArrayLike | QArray, w: Weight | Prepared) -> Choice:
    """What `matmul(x, w)` would run, and why. `x` needs only a shape and a dtype."""
    if scaled.is_native(x, w):
        return Choice("xla", "both operands go to the tensor cores as they are")
    if isinstance(x, QArray):
        return _choose(jax.eval_shape(dequantize, x), w, None)
    return _choose(jax.eval_shape(jnp.asarray, x), w, None)


def _choose(x: jax.Array, w: Weight | Prepared, wanted: Implementation | None) -> Choice:
    if not isinstance(w, Prepared):
        check_weight(w)
    inputs, outputs = (*w.shape, 1) if len(w.shape) == 1 else w.shape[-2:]
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"cannot multiply activations of {x.shape} by a weight of {w.shape}")
    rows = math.prod(x.shape[:-1] if len(w.shape) <= 2 else x.shape[-2:-1])
    choice = choose(wanted, w, x.dtype, (rows, inputs, outputs))
    laid_out = isinstance(w, Prepared) and isinstance(w._layout, Tiles | LosslessTiles)
    if wanted is None and choice.implementation == "pallas" and not laid_out:
        return Choice("xla", "the weight was not prepared for the kernel; pass prepare(w)")
    return choice


@functools.partial(jax.jit, static_argnums=2)
def _matmul(x: jax.Array, w: Prepared, choice: Choice) -> jax.Array:
    def one_matrix(x: jax.Array, w: Prepared) -> jax.Array:
        if w._permutation is not None:
            x = x[..., w._permutation]
        y = _product(x.reshape(-1, x.shape[-1]), lax.stop_gradient(w._layout), choice)
        return y.reshape(x.shape[:-1] + w._matrix_shape[1:])

    w_batch = w.shape[: -len(w._matrix_shape)]
    if not w_batch:
        return one_matrix(x, w)
    batch = jnp.broadcast_shapes(x.shape[:-2], w_batch)
    x = jnp.broadcast_to(x, batch + x.shape[-2:])
    # Axes that the weight lacks, or has with length 1, become more rows rather than copies of it.
    shared = [i - len(w_batch) for i, size in enumerate(w_batch) if size == 1]
    w = jax.tree.map(lambda leaf: leaf.squeeze([len(w_batch) + i for i in shared]), w)
    multiply = one_matrix
    for axis, size in reversed(list(enumerate((1,) * (len(batch) - len(w_batch)) + w_batch))):
        if size != 1:
            position = axis - sum(s != 1 for s in w_batch[: axis - len(batch)])
            multiply = jax.vmap(multiply, (position, 0), position)
    return multiply(x, w)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _product(x: jax.Array, w: AnyLayout, choice: Choice) -> jax.Array:
    multiply = jax.custom_batching.custom_vmap(functools.partial(_run, choice=choice))

    @multiply.def_vmap
    def _(size: int, batched: list, x: jax.Array, w: AnyLayout) -> tuple[jax.Array, bool]:
        if not any(jax.tree.leaves(batched[1])):  # more rows, so XLA's form is picked again
            rows = x.reshape(-1, x.shape[-1])
            return _product(rows, w, choice).reshape(*x.shape[:-1], -1), True

        def at(index: jax.Array) -> jax.Array:
            picked = jax.tree.map(lambda a, mapped: a[index] if mapped else a, [x, w], batched)
            return _product(*picked, choice)

        return lax.map(at, jnp.arange(size)), True

    return multiply(x, w)


@_product.defjvp
def _product_jvp(choice: Choice, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    x, w = primals
    linear = _LINEAR_FORMS[type(w)]
    return _product(x, w, choice), linear(tangents[0], w).astype(x.dtype)


def _run(x: jax.Array, w: AnyLayout, choice: Choice) -> jax.Array:
    config, interpret = choice._config, choice.implementation == "interpret"
    if config is not None and isinstance(w, Words | Tiles):
        return tiles.kernel_product(x, tiles.of(w, x.shape[1], config.lookup), config, interpret)
    if config is not None and isinstance(w, Compressed | LosslessTiles):
        return lossless_tiles.kernel_product(x, lossless_tiles.of(w), config, interpret)
    # Tied to x, the decoding cannot be moved out of a loop, which would store every weight.
    x, w = lax.optimization_barrier((x, w))
    return _FASTEST_FORMS[type(w)](x, w).astype(x.dtype)
