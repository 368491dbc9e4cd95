"""`matmul`: shapes, platforms, batching and gradients around the back ends."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from numfmt.formats.hadamard import hadamard
from numfmt.native.launch import in_one_piece, vmapped_by_rows
from numfmt.native.partitioning import WHOLE, Shard
from numfmt.ops import backends, shards
from numfmt.ops.backends import xla
from numfmt.ops.choice import Choice, Implementation, Problem
from numfmt.ops.layouts.tiles import Routed
from numfmt.ops.prepared import (
    Prepared,
    Weight,
    as_prepared,
    check_leaves,
    check_weight,
    matrix_shape,
    stored,
)
from numfmt.quant import QArray, Scheme, dequantize, platforms
from numfmt.quant.scheme import is_fitted
from numfmt.quant.sharding import partitioned, spec_of
from numfmt.quant.storage import check_one_axis, moves_inputs
from numfmt.tracing.differentiating import differentiated_as

Choices = tuple[tuple[str, Choice], ...]  # by platform


def matmul(
    x: ArrayLike | QArray, w: Weight | Prepared, implementation: Implementation | None = None
) -> jax.Array:
    """Compute `x @ dequantize(w)`, straight from the packed bytes.

    Shapes follow `jnp.matmul`. The sum is accumulated in float32 and returned in `x`'s dtype, or
    in float32 if `x` is quantized. Gradients flow to `x`; the weight is a constant.

    Args:
      x: activations, dense or quantized. INT8 ones reach a CPU's integer dot. On a GPU or TPU,
        quantized ones reach the 8-bit units if both operands are FP8, or both INT8, and `w` is
        not prepared.
      w: a lossless weight, or one whose blocks run along the contracted axis; best prepared.
      implementation: `"native"` (CPU kernels), `"pallas"` (GPU kernels), `"interpret"` (those, on
        the CPU interpreter), `"xla"`, or None for the best one on the operands' platform. A named
        one that cannot run raises and says why.

    Returns:
      The product, as a dense array.

    Raises:
      ValueError: if the shapes or the blocks' axis do not fit, or a named back end cannot run.
      TypeError: if `w` is dense, or one of its leaves was cast.

    Examples:
      >>> import numfmt as nf
      >>> w = nf.quantize(jnp.full((8, 32), 3.0), "mxfp4")  # [out, in]
      >>> float(matmul(jnp.ones(32), nf.prepare(w.T))[0])
      96.0
    """
    x = x if isinstance(x, QArray) else jnp.asarray(x)
    if isinstance(x, QArray):
        check_one_axis(x)
    problem = _problem(x, w)
    choices = _choices(implementation, problem, platforms.possible_platforms((x, w)))
    if 0 in x.shape + w.shape:
        operands = (jax.ShapeDtypeStruct(a.shape, x.dtype) for a in (x, w))
        return jnp.zeros_like(jax.eval_shape(jnp.matmul, *operands))
    # On these platforms, quantized activations reach the product without being decoded.
    undecoded = tuple(
        platform
        for platform, choice in choices
        if _takes_quantized(x, w, choice, problem._replace(platform=platform))
    )
    # The result is sharded as the activations' rows and the weight's columns are.
    spec = list(_split(x)[:-1])
    if len(w.shape) > 1:
        columns = _split(w)[-1]
        spec.append(None if columns in spec else columns)
    return partitioned(lambda x, w: _matmul(x, w, choices, undecoded), spec, x, w)


def choose_implementation(
    x: ArrayLike | QArray | jax.ShapeDtypeStruct, w: Weight | Prepared
) -> Choice:
    """Say which implementation `matmul(x, w)` would run, and why.

    Args:
      x: the activations. Dense ones need only a shape and a dtype.
      w: a weight, as `matmul` takes it.

    Returns:
      The back end's name, and the reason in words.

    Raises:
      ValueError: as `matmul` does.

    Examples:
      >>> import numfmt as nf
      >>> w = nf.prepare(nf.quantize(jnp.ones((8, 32)), "mxfp4").T, "xla")
      >>> choose_implementation(jnp.ones(32), w).implementation
      'xla'
    """
    if not isinstance(x, QArray | jax.Array):
        x = jax.eval_shape(jnp.asarray, x)
    problem = _problem(x, w)
    choice = backends.choose(None, problem)
    if _takes_quantized(x, w, choice, problem):
        units = "integer dot" if problem.platform == "cpu" else "tensor cores"
        return Choice(choice.implementation, f"both operands go to the {units} as they are")
    return choice


def takes_quantized(scheme: Scheme, w: Weight | Prepared) -> bool:
    """Say whether activations in `scheme` would meet `w` undecoded, on the device that holds it."""
    x = jax.ShapeDtypeStruct((1, matrix_shape(w)[0]), jnp.float32)
    problem = _problem(x, w)
    backend = backends.named(backends.choose(None, problem).implementation)
    return backend.takes_quantized(scheme, problem)


def _problem(x: Any, w: Weight | Prepared) -> Problem:
    """Check the operands, and describe their product to the back ends."""
    dtype: DTypeLike = jnp.float32 if isinstance(x, QArray) else x.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"activations must be floats or a QArray, not {dtype}")
    check_weight(w)
    inputs, outputs = matrix_shape(w)
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"cannot multiply activations of {x.shape} by a weight of {w.shape}")
    rows = math.prod(x.shape[:-1] if len(w.shape) <= 2 else x.shape[-2:-1])
    return Problem(
        stored(w),
        dtype=dtype,
        shape=(rows, inputs, outputs),
        platform=platforms.likely_platform((x, w)),
        preparing=False,
        likely=True,
    )


def _choices(wanted: Implementation | None, problem: Problem, possible: tuple[str, ...]) -> Choices:
    """Choose a back end for each platform that the product might be lowered for."""
    if wanted is not None:  # On any other platform, lowering fails.
        supported = backends.named(wanted).platforms
        possible = tuple(platform for platform in possible if platform in supported) or possible
    choices = []
    for platform in possible:
        there = problem._replace(platform=platform, likely=platform == problem.platform)
        choices.append((platform, backends.choose(wanted, there)))
    return tuple(choices)


def _takes_quantized(x: Any, w: Weight | Prepared, choice: Choice, problem: Problem) -> bool:
    """Say whether `x` is quantized in a way that the chosen back end multiplies as it is."""
    if not isinstance(x, QArray) or len(w.shape) != 2 or is_fitted(x.scheme):
        return False
    permuted = isinstance(w, Prepared) and w._permutation is not None
    moved = permuted or moves_inputs(x) or moves_inputs(w)
    by_row = x.tensor_scale is not None and x.tensor_scale.ndim > 0
    along_inputs = (x.axis == -1 or x.scheme.transposable) and not moved and not by_row
    return along_inputs and backends.named(choice.implementation).takes_quantized(x.scheme, problem)


def _split(a: jax.Array | Weight | Prepared) -> tuple[Any, ...]:
    """Return the mesh axes that each axis is explicitly split over, as far as its layout tells."""
    if isinstance(a, QArray):
        return tuple(spec_of(a.data)[axis] for axis in a._axes)
    if isinstance(a, jax.Array):
        return spec_of(a)
    names = shards.dimensions(stored(a)).names[0].split()
    first = jax.tree.leaves(stored(a))[0]
    return (spec_of(first)[names.index("n")] if "n" in names else None,)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _matmul(
    x: jax.Array | QArray, w: Weight | Prepared, choices: Choices, undecoded: tuple[str, ...]
) -> jax.Array:
    if not isinstance(x, QArray):
        return _stacked(x, as_prepared(w), choices)
    check_leaves(x)
    check_leaves(w)

    def decoded(x: QArray, w: Weight | Prepared) -> jax.Array:
        rest = tuple((p, choice) for p, choice in choices if p not in undecoded or p == "default")
        return _stacked(dequantize(x), as_prepared(w), rest)

    def as_they_are(choice: Choice, x: QArray, w: Weight | Prepared) -> jax.Array:
        backend = backends.named(choice.implementation)
        multiply = backend.multiply_quantized
        assert multiply is not None
        if backend.partial_sums is None:
            return multiply(x, stored(w))
        outputs = w.shape[1]

        def on_shard(shard: Shard, x: QArray, layout: Any) -> jax.Array:
            return multiply(x, backends.laid_out(layout, choice, outputs // shard.count("n")))

        def in_jax(x: QArray, layout: Any) -> jax.Array:
            y = xla.linear(dequantize(x).reshape(-1, x.shape[-1]), layout, outputs)
            return y.reshape(*x.shape[:-1], outputs)

        portable = in_jax if "default" in dict(choices) else None
        return shards.product(on_shard, x, as_prepared(w)._layout, portable)

    branches = {p: functools.partial(as_they_are, dict(choices)[p]) for p in undecoded}
    rest = [p for p, _ in choices if p not in undecoded]
    # Platforms share one trace of the decoded product, unless the default takes 8-bit operands.
    others = dict.fromkeys(["default"] if "default" in rest else rest, decoded)
    multiply = functools.partial(platforms.on_platforms, **branches, **others)
    return in_one_piece(multiply, *lax.stop_gradient((x, w)))


def in_basis_of_codes(x: jax.Array, w: Any) -> tuple[jax.Array, Any]:
    """Move a weight's channel scales and rotation onto its activations. The product stays.

    `w` is a matrix; or a stack of them, and then `x` is `[stack, rows, inputs]`.
    """
    scales = getattr(w, "channel_scale", None)
    rotation = getattr(w, "rotation", 1)
    if scales is None and rotation == 1:
        return x, w
    moved = x.astype(jnp.float32)
    if scales is not None:
        moved *= lax.expand_dims(scales.astype(jnp.float32), range(scales.ndim - 1, x.ndim - 1))
    if rotation > 1:
        moved = hadamard(moved, rotation)
    return moved.astype(x.dtype), dataclasses.replace(w, channel_scale=None, rotation=1)


def _stacked(x: jax.Array, w: Prepared, choices: Choices) -> jax.Array:
    """Multiply dense activations by a matrix or a stack of them, broadcasting as NumPy does."""
    outputs = matrix_shape(w)[1]

    def one_matrix(x: jax.Array, w: Prepared) -> jax.Array:
        x, w = in_basis_of_codes(x, w)
        if w._permutation is not None:
            x = x[..., w._permutation]
        y = _product(x.reshape(-1, x.shape[-1]), lax.stop_gradient(w._layout), choices, outputs)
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
    aligned = (1,) * (len(batch) - len(w_batch)) + w_batch
    for axis, size in reversed(list(enumerate(aligned))):
        if size != 1:
            position = axis - sum(s != 1 for s in w_batch[: axis - len(batch)])
            multiply = jax.vmap(multiply, (position, 0), position)
    return multiply(x, w)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _product(x: jax.Array, w: object, choices: Choices, outputs: int) -> jax.Array:
    """Multiply `[rows, K]` by one layout. Derivatives go through the XLA form."""

    default = dict(choices).get("default")  # XLA's, unless a back end was named

    def on_shard(choice: Choice, shard: Shard, x: jax.Array, w: object) -> jax.Array:
        backend = backends.named(choice.implementation)
        own = len(x), x.shape[1], outputs // shard.count("n")
        whole = own[0] * shard.count("m0"), own[1] * shard.count("k"), outputs
        layout = backends.laid_out(w, choice, own[2])
        config = choice._config
        if own != whole:
            config = backend.for_shard(config, layout, whole, own)
        if own[1] != whole[1]:
            x = x.astype(backend.partial_sums)
        return backend.multiply(x, layout, config)

    def run(choice: Choice, x: jax.Array, w: object) -> jax.Array:
        if backends.named(choice.implementation).partial_sums is None:
            return on_shard(choice, WHOLE, x, w)
        portable = None if default is None else functools.partial(on_shard, default, WHOLE)
        return shards.product(functools.partial(on_shard, choice), x, w, portable)

    def run_grouped(choice: Choice, routed: tuple[jax.Array, jax.Array], stack: Any) -> jax.Array:
        multiply = backends.named(choice.implementation).multiply_grouped
        if multiply is None:
            return lax.map(lambda each: run(choice, each[0], Routed(each[1], stack)), routed)

        def on_tiles(_: Shard, routed: tuple[jax.Array, jax.Array], stack: Any) -> jax.Array:
            return multiply(routed[0], routed[1], stack, choice._config)

        portable = None
        if default is not None and default != choice:
            portable = functools.partial(run_grouped, default)
        return shards.product(on_tiles, routed, stack, portable)

    def on_each(form: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        branches = {
            platform: functools.partial(form, choice)
            for platform, choice in choices
            if platform == "default" or choice != default
        }
        return vmapped_by_rows(functools.partial(platforms.on_platforms, **branches))

    rows = lax.stop_gradient(x)
    if isinstance(w, Routed):
        y = on_each(run_grouped)((rows[None], w.owner[None]), w.stack)[0]
    else:
        y = on_each(run)(rows, w)
    return differentiated_as(y, lambda x, w: xla.linear(x, w, outputs).astype(x.dtype), x, w)


@_product.defjvp
def _product_jvp(
    choices: Choices, outputs: int, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    x, w = primals
    return _product(x, w, choices, outputs), xla.linear(tangents[0], w, outputs).astype(x.dtype)
