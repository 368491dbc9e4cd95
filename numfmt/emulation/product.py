"""`matmul`: a matrix product, summed as a card or any other accumulator sums it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from numfmt.emulation import arithmetic, native, operands, reference
from numfmt.emulation.accumulators import Accumulator, AccumulatorLike, chosen, resolved
from numfmt.emulation.arithmetic import Arithmetic
from numfmt.emulation.factors import OF_ZERO, Factors, split
from numfmt.emulation.inputs import Input, Inputs, block_length, input_of, pair_of
from numfmt.emulation.multiply_add import multiply_add
from numfmt.emulation.operands import Operand
from numfmt.formats import FloatFormat, Format, get_format
from numfmt.formats.bits import INFINITY, QUIET_NAN, from_bits, to_bits
from numfmt.formats.registry import FP32, FormatLike
from numfmt.formats.rounding import Rounding, check_rounding
from numfmt.native.launch import varying_like
from numfmt.native.partitioning import per_shard
from numfmt.quant import QArray, Scheme, platforms
from numfmt.quant.kernel_choice import platform_branches
from numfmt.quant.sharding import partitioned
from numfmt.tracing.differentiating import differentiated_as
from pallas_kernels.block_scaled.random import seed_of


@dataclasses.dataclass(frozen=True)
class _Product:
    """All that is static about a product. `branches` are the platforms that have a form each."""

    storage: tuple[Format | Scheme, Format | Scheme]
    accumulator: Accumulator | Format
    result: Format
    rounding: Rounding
    branches: tuple[str, ...]

    @property
    def inputs(self) -> tuple[Input, Input]:
        return input_of(self.storage[0]), input_of(self.storage[1])


def matmul(
    a: ArrayLike | QArray,
    b: ArrayLike | QArray,
    c: ArrayLike | None = None,
    *,
    inputs: Inputs | None = None,
    accumulator: AccumulatorLike,
    result: FormatLike = "fp32",
    rounding: Rounding = "nearest_even",
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Compute `c + a @ b`, bit for bit as an accumulator sums it.

    The derivative is that of the dense product of the rounded operands.

    Args:
      a: real numbers, or a `QArray` that is quantized along K. Shapes follow `jnp.matmul`.
      b: the same. The scales of MX and NVFP4 blocks enter the sum. Any other scale multiplies the
        sum of the products that share it, and those sums are added in float32.
      c: where the total starts. It broadcasts to the result. If a scale other than 1 multiplies
        the sum, `c` is added after that.
      inputs: a format to which dense operands are rounded to nearest, a scheme in which they are
        quantized, or a pair of those. With None, each keeps its dtype or its scheme.
      accumulator: a card's name, an `Accumulator`, or a format. A format means a plain sum of
        exact products, in order, with one rounding at each step.
      result: the format of the result, in which a card also holds its running total.
      rounding: the mode of a plain sum, as in `encode`.
      key: a random key, for stochastic rounding only.
      implementation: `"native"`, `"xla"`, or None for the faster. All give the same bits.

    Returns:
      A float32 array of values of `result`.

    Raises:
      ValueError: if the accumulator does not take the inputs or an option, or the shapes do not
        go together.

    Examples:
      >>> ones = jnp.ones(4096)
      >>> float(matmul(ones, ones, accumulator="fp16"))
      2048.0
      >>> float(matmul(ones, ones / 16, 1024.0, inputs="e4m3", accumulator="H100"))
      1024.0
    """
    wanted = pair_of(inputs)
    a = operands.as_array(a, wanted[0])
    b = operands.as_array(b, wanted[1])
    storage = operands.storage_of(a, wanted[0]), operands.storage_of(b, wanted[1])
    result = get_format(result)
    summing = chosen(resolved(accumulator), *storage, result)
    if isinstance(summing, Accumulator) and (rounding != "nearest_even" or key is not None):
        raise ValueError(
            f"rounding and key are for a plain sum in a format; {accumulator} rounds in its own way"
        )
    check_rounding(rounding, key)
    start = jnp.zeros((), jnp.float32) if c is None else operands.as_array(c, result)
    why_not = functools.partial(native.why_not, summing, rounding)
    branches = platform_branches(implementation, (a, b, start), why_not)
    return _matmul(_Product(storage, summing, result, rounding, branches), a, b, start, key)


@functools.partial(jax.jit, static_argnums=0)
def _matmul(
    product: _Product,
    a: jax.Array | QArray,
    b: jax.Array | QArray,
    c: jax.Array,
    key: jax.Array | None,
) -> jax.Array:
    shape = _result_shape(a.shape, b.shape, c.shape)
    a_parts, a_values = operands.prepared(a, product.storage[0], -1)
    b_parts, b_values = operands.prepared(b, product.storage[1], max(-b.ndim, -2))
    start = operands.rounded(c, product.result)
    c_values = operands.straight_through(start, c)
    seed = None if key is None else seed_of(key)

    def values(a: Operand, b: Operand, c: jax.Array, seed: jax.Array | None) -> jax.Array:
        stacks = _as_stacks(a, b, jnp.broadcast_to(c, shape))
        total = operands.rounded(_scaled_sums(product, *stacks, seed), product.result)
        # Processors differ in the NaN that they make.
        return from_bits(jnp.where(jnp.isnan(total), QUIET_NAN, to_bits(total))).reshape(shape)

    def spec(_: Any) -> jax.P:
        return jax.eval_shape(_dense, a_values, b_values, c_values).sharding.spec

    total = partitioned(values, spec, a_parts, b_parts, start, seed)
    return differentiated_as(total, _dense, a_values, b_values, c_values)


def _dense(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    product = jnp.matmul(a, b, precision="highest")
    return product + lax.broadcast_to_rank(c, product.ndim)


def _result_shape(a: tuple[int, ...], b: tuple[int, ...], c: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b or a[-1] != b[max(-len(b), -2)]:
        raise ValueError(f"shapes {a} and {b} do not share a contracted axis")
    columns = b[-1:] if len(b) > 1 else ()
    shape = (*jnp.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *columns)
    lengths = zip(c[::-1], shape[::-1], strict=False)
    if len(c) > len(shape) or any(own not in (1, full) for own, full in lengths):
        raise ValueError(f"c has shape {c}, which does not broadcast to the product's {shape}")
    return shape


def _as_stacks(a: Operand, b: Operand, c: jax.Array) -> tuple[Operand, Operand, jax.Array]:
    """Reshape to `[batch, M, K]`, `[batch, K, N]` and `[batch, M, N]`."""
    if b.elements.ndim == 1:
        b = jax.tree.map(lambda x: x[:, None], b)
    if b.elements.ndim == 2 or a.elements.ndim == 1:  # One `b` serves all the rows of `a`.
        a = jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), a)
    batch = jnp.broadcast_shapes(a.elements.shape[:-2], b.elements.shape[:-2])

    def stacked(x: jax.Array) -> jax.Array:
        matrix = x.shape[-2:]
        return jnp.broadcast_to(x, (*batch, *matrix)).reshape(math.prod(batch), *matrix)

    a, b = jax.tree.map(stacked, (a, b))
    return a, b, c.reshape(*a.elements.shape[:2], b.elements.shape[2])


def _scaled_sums(
    product: _Product, a: Operand, b: Operand, c: jax.Array, seed: jax.Array | None
) -> jax.Array:
    """Sum each stretch of K over which the outer scales are constant, and add it to `c`, scaled."""
    length = a.elements.shape[2]
    if (a.outer_scale is None and b.outer_scale is None) or not length:
        return _sums(product, a, b, c, seed)
    zeros = jnp.zeros_like(c)
    stretch = _stretch(product) or length
    if stretch >= length:
        scale = _outer_scale(a, b)
        sums = _sums(product, a, b, jnp.where(scale == 1, c, zeros), seed)
        return jnp.where(scale == 1, sums, added_with_scale(sums, scale, c))

    def step(total: jax.Array, each: tuple[jax.Array, Operand, Operand]) -> jax.Array:
        index, a, b = each
        sums = _sums(product, a, b, zeros, reference.nth_seed(seed, index))
        return added_with_scale(sums, _outer_scale(a, b), total)

    def in_stretches(operand: Operand, axis: int) -> Operand:
        def cut(x: jax.Array) -> jax.Array:
            x = _padded(x, stretch, axis, 0)
            pieces = x.reshape(*x.shape[:axis], len(indexes), stretch, *x.shape[axis + 1 :])
            return jnp.moveaxis(pieces, axis, 0)

        return jax.tree.map(cut, operand)

    indexes = jnp.arange(-(-length // stretch), dtype=jnp.uint32)
    stretches = indexes, in_stretches(a, 2), in_stretches(b, 1)
    return reference.fold(step, varying_like(seed, c), stretches)


def _stretch(product: _Product) -> int:
    """Return how many products in a row share their outer scales, or 0 if all of them do."""
    schemes = (each for each in product.storage if isinstance(each, Scheme))
    return math.gcd(*(block_length(each) or 0 for each in schemes if not input_of(each).scale))


def _outer_scale(a: Operand, b: Operand) -> jax.Array:
    """Multiply the outer scales at the start of K, to an array that broadcasts to the result."""
    one = jnp.ones((1, 1, 1), jnp.float32)
    rows = one if a.outer_scale is None else a.outer_scale[:, :, :1]
    columns = one if b.outer_scale is None else b.outer_scale[:, :1, :]
    return arithmetic.compute(Arithmetic(FP32), "mul", None, rows, columns)


def added_with_scale(sums: jax.Array, scale: jax.Array, total: jax.Array) -> jax.Array:
    """Compute `sums * scale + total` in float32, with one rounding."""
    return arithmetic.rounded(
        Arithmetic(FP32), multiply_add(split(sums), split(scale), total), None
    )


def _sums(
    product: _Product, a: Operand, b: Operand, c: jax.Array, seed: jax.Array | None
) -> jax.Array:
    """Add the products to `c` in the accumulator. The outer scales play no part."""
    accumulator = product.accumulator
    rows = operands.factors(a, product.inputs[0], accumulator)
    columns = operands.factors(b, product.inputs[1], accumulator)
    if isinstance(accumulator, Accumulator):
        rows = _in_whole_groups(rows, accumulator.group, 2)
        columns = _in_whole_groups(columns, accumulator.group, 1)
        if accumulator.method == "pairwise":
            c = from_bits(jnp.where(to_bits(c) & INFINITY == 0, 0, to_bits(c)))
    else:
        using = Arithmetic(accumulator, product.rounding)
        c = arithmetic.round_values(using, c, reference.nth_seed(seed, a.elements.shape[2]))
    if not a.elements.size or not c.size:
        return c
    forms: dict[str, Callable[..., jax.Array]] = {"cpu": _natively, "default": _in_jax}
    branches = {name: functools.partial(forms[name], product) for name in product.branches}
    return platforms.on_platforms(rows, columns, c, seed, **branches)


def _in_jax(
    product: _Product, a: Factors, b: Factors, c: jax.Array, seed: jax.Array | None = None
) -> jax.Array:
    if isinstance(product.accumulator, Accumulator):
        assert isinstance(product.result, FloatFormat)
        return reference.grouped_sums(a, b, c, product.accumulator, product.result)
    return reference.plain_sums(a, b, c, Arithmetic(product.accumulator, product.rounding), seed)


def _natively(product: _Product, a: Factors, b: Factors, c: jax.Array, seed: None) -> jax.Array:
    if isinstance(product.accumulator, Accumulator):
        assert isinstance(product.result, FloatFormat)
        settings = native.grouped_settings(product.accumulator, product.result, product.inputs)
    else:
        assert isinstance(product.accumulator, FloatFormat)
        settings = native.plain_settings(product.accumulator, product.rounding)
    # K is never split, since the order of the sum decides its bits.
    names = ["batch m _"] * 2, ["batch _ n"] * 2, "batch m n"
    return per_shard(
        lambda shard, a, b, c: native.sums(a, b, c, settings),
        (a, b, c),
        names,
        "batch m n",
        portable=functools.partial(_in_jax, product),
    )


def _in_whole_groups(x: Factors, group: int, axis: int) -> Factors:
    """Fill the last group with zeros, as a kernel on the card would."""
    significand = _padded(x.significand, group, axis, 0)
    return Factors(significand, _padded(x.exponent, group, axis, OF_ZERO))


def _padded(x: jax.Array, multiple: int, axis: int, value: int) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths, constant_values=value)
