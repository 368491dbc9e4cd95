"""Correctly rounded arithmetic in any format, on values that are held as float32."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.emulation import exact
from numfmt.emulation.exact import Exact
from numfmt.formats import FloatFormat, Format, decode, get_format
from numfmt.formats.bits import INFINITY, MAGNITUDE, SIGN, from_bits, to_bits
from numfmt.formats.encoding import encode_with
from numfmt.formats.registry import FP32, FormatLike
from numfmt.formats.rounding import Rounding, check_mode, truncates
from pallas_kernels.block_scaled.random import positions, random_bits

OPERATIONS = "add", "sub", "mul", "div", "sqrt"
_HALF = np.uint32(1 << 31)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """A format, and the way in which a result is rounded to it.

    Attributes:
      format: the format of every result, or its name.
      rounding: one of the modes that `encode` lists.
      saturate: whether a result out of range is clamped, or else overflows as in `encode`.
      accumulator: how sums and products of many values are formed, as `matmul` takes it. With
        None they are formed in float32, and rounded once.

    Raises:
      ValueError: if the mode is unknown, or the format is too close to float32 to round once.

    Examples:
      >>> Arithmetic("bf16", "stochastic").format.name
      'bf16'
    """

    format: Format
    rounding: Rounding = "nearest_even"
    saturate: bool = False
    accumulator: Any = None

    if TYPE_CHECKING:  # a name is taken too, and becomes a format

        def __init__(
            self,
            format: FormatLike,
            rounding: Rounding = "nearest_even",
            saturate: bool = False,
            accumulator: Any = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", get_format(self.format))
        check_mode(self.rounding)
        fmt = self.format
        if not isinstance(fmt, FloatFormat) or fmt == FP32 or "nearest" not in self.rounding:
            return
        if min(23, fmt.min_exponent + 149) - fmt.mantissa_bits < 2:
            raise ValueError(
                f"{fmt.name} is too close to float32 to be rounded to nearest only once; use fp32, "
                "or a format whose last place is at least 4 times float32's"
            )


def compute(
    arithmetic: Arithmetic, operation: str, seed: jax.Array | None, *operands: jax.Array
) -> jax.Array:
    """Apply one of `OPERATIONS` to float32 operands, and round its exact result once.

    `seed` is that of `random_bits` for stochastic rounding, and otherwise None.
    """
    return compute_both(arithmetic, operation, seed, *operands)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute_both(
    arithmetic: Arithmetic, operation: str, seed: jax.Array | None, *operands: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return what `compute` does, and the result in float32, which never underflows to zero."""
    return round_both(arithmetic, exactly(operation, arithmetic.rounding, *operands), seed)


@functools.partial(jax.jit, static_argnums=0)
def round_both(
    arithmetic: Arithmetic, value: Exact, seed: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Round an exact value to the format, and also to odd in float32."""
    return rounded(arithmetic, value, seed), _to_odd(value)


@functools.partial(jax.jit, static_argnums=0)
def round_values(arithmetic: Arithmetic, x: jax.Array, seed: jax.Array | None) -> jax.Array:
    """Round float32 values."""
    return _to_format(arithmetic, x, _random_words(x.shape, seed, 0))


def exactly(operation: str, rounding: Rounding, *operands: jax.Array) -> Exact:
    """Apply one of `OPERATIONS`. The rounding only decides the sign of a sum that is zero."""
    operands = tuple(jnp.broadcast_arrays(*operands))
    if operation in ("add", "sub"):
        a, b = operands
        b = b if operation == "add" else from_bits(to_bits(b) ^ SIGN)
        return exact.add(a, b, zero_is_negative=rounding == "down")
    return {"mul": exact.multiply, "div": exact.divide, "sqrt": exact.sqrt}[operation](*operands)  # type: ignore[operator]


def rounded(arithmetic: Arithmetic, value: Exact, seed: jax.Array | None) -> jax.Array:
    """Round to float32 and then to the format, in such a way that the two make one rounding."""
    shape = value.bits.shape
    in_float32 = _to_float32(arithmetic, value, _random_words(shape, seed, 1))
    return _to_format(arithmetic, in_float32, _random_words(shape, seed, 0))


def _to_float32(arithmetic: Arithmetic, value: Exact, random: jax.Array | None) -> jax.Array:
    """Take the first of the two steps.

    A directed or a stochastic rounding onto a finer grid changes nothing about the same rounding
    onto a coarser one. Before a rounding to nearest, this one is to odd, which keeps ties apart.
    """
    bits, fraction = value
    rounding = arithmetic.rounding
    is_inexact = fraction != 0
    if rounding == "stochastic":
        assert random is not None
        increases = random < fraction
    elif rounding in ("up", "down", "toward_zero"):
        increases = is_inexact & ~truncates(bits, rounding)
    elif arithmetic.format != FP32 or "nearest" not in rounding:
        return _to_odd(value)
    elif rounding == "nearest_away":
        increases = fraction >= _HALF
    else:
        increases = fraction > _HALF - (bits & 1)
    if not isinstance(arithmetic.format, FloatFormat):
        # Such a format may treat infinity otherwise than a large number, as a posit does.
        increases &= (bits & MAGNITUDE) < INFINITY - 1
    return from_bits(bits + increases.astype(jnp.uint32))


def _to_odd(value: Exact) -> jax.Array:
    return from_bits(value.bits | (value.fraction != 0).astype(jnp.uint32))


def _to_format(arithmetic: Arithmetic, x: jax.Array, random: jax.Array | None) -> jax.Array:
    fmt = arithmetic.format
    if fmt == FP32 and not arithmetic.saturate:
        return x
    values = decode(encode_with(x, fmt, arithmetic.rounding, random, arithmetic.saturate), fmt)
    return values if fmt.has_nan else jnp.where(jnp.isnan(x), jnp.nan, values)


def _random_words(shape: tuple[int, ...], seed: jax.Array | None, stream: int) -> jax.Array | None:
    """Draw a word for each value. The two steps of a rounding have a stream each."""
    return None if seed is None else random_bits(seed, 2 * positions(shape) + stream)
