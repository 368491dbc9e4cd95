"""Where the casts and the products of a training step run: in XLA, or in CPU or GPU kernels.

Every back end gives the same types, so the platform that a step is lowered for picks among them.
That choice is made within each shard, since a collective in a branch can deadlock on a CPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from numfmt.emulation import linear as emulated
from numfmt.formats.widening import widen
from numfmt.ops import Choice, scaled, scaled_native
from numfmt.quant import QArray, dequantize, platforms
from numfmt.training import fp8_kernels, native_passes, passes, shards
from numfmt.training.passes import Copy

Result = TypeVar("Result")


class Backends(NamedTuple):
    """The kernels that a product uses in place of XLA.

    Attributes:
      native: whether a CPU runs the native kernels, for the casts and products that they take.
      family: the name of the GPU kernels that serve the recipe, or None for XLA.
      kernels: the settings of those GPU kernels.
      named: whether the caller named the back end, which then runs on any platform.
      accumulator: the one that is emulated in place of any back end's product, or None.
    """

    native: bool = False
    family: str | None = None
    kernels: Choice = Choice("xla", "no kernel serves the recipe")
    named: bool = False
    accumulator: Any = None


XLA = Backends()
PER_TENSOR = "fp8_training", "fp8_forward"  # the families that cast with one scale
SMALL_SCALES = "mxfp8_training", "nvfp4_training"  # those whose cast also chooses the scales


def maxima(x: jax.Array, copies: tuple[Copy, ...], choice: Backends) -> tuple[jax.Array, ...]:
    """Run `passes.maxima`."""
    x = _in_a_kernels_type(x)
    if not choice.native or native_passes.why_not(copies):
        return passes.maxima(x, copies)
    measure = _either("cpu", choice, native_passes.maxima, passes.maxima)
    return shards.maxima(measure, x, copies, choice.named)


def encoded(
    x: jax.Array,
    copies: tuple[Copy, ...],
    factors: Sequence[jax.Array],
    seeds: Sequence[jax.Array | None],
    choice: Backends,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Run `passes.encoded`."""
    x = _in_a_kernels_type(x)
    if choice.family in PER_TENSOR:
        kernel = functools.partial(fp8_kernels.encoded, choice=choice.kernels)
        encode = _either("cuda", choice, kernel, passes.encoded)
    elif choice.native and not native_passes.why_not(copies):
        encode = _either("cpu", choice, native_passes.encoded, passes.encoded)
    else:
        return passes.encoded(x, copies, factors, seeds)
    return shards.encoded(encode, x, copies, factors, seeds, choice.named)


def multiply(
    a: scaled.Operand, b: scaled.Operand, dtype: jax.typing.DTypeLike, choice: Backends
) -> jax.Array:
    """Multiply `[M, K]` by `[K, N]` with float32 sums, and convert the result to `dtype`."""
    if choice.accumulator is not None:
        return emulated.product(a, b, choice.accumulator).astype(dtype)
    on_shard = functools.partial(_multiply, choice=choice)
    portable = None if choice.named else scaled.xla_product
    return shards.product(on_shard, a, b, portable).astype(dtype)


def multiply_by_decoded(dy: jax.Array, w: QArray, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Multiply dense `[M, N]` by the values of `[N, K]`, whose blocks run along any axis.

    Each shard decodes for itself, so that a gather still moves codes.
    """

    def decoded(dy: jax.Array, w: QArray) -> jax.Array:
        return scaled.xla_product(dy, dequantize(w, dy.dtype))

    return shards.product(decoded, dy, w, portable=decoded).astype(dtype)


def _multiply(a: scaled.Operand, b: scaled.Operand, choice: Backends) -> jax.Array:
    in_xla = functools.partial(scaled.xla_product, a, b)
    if not (isinstance(a, QArray) and isinstance(b, QArray) and a.size and b.size):
        return in_xla()
    if choice.family and choice.family not in SMALL_SCALES:
        interpret = choice.kernels.implementation == "interpret"
        kernel = functools.partial(scaled.kernel_product, a, b, choice.kernels._config, interpret)
        return on_gpu(choice, lambda: kernel().astype(jnp.float32), in_xla)
    if not choice.native or scaled_native.why_not(a.scheme, b.scheme):
        return in_xla()
    return _either("cpu", choice, scaled_native.product, scaled.xla_product)(a, b)


def on_gpu(choice: Backends, kernel: Callable[[], Result], in_xla: Callable[[], Result]) -> Result:
    """Run a GPU kernel, or its XLA form if the program is lowered for some other platform."""
    return _either("cuda", choice, kernel, in_xla)()


def _in_a_kernels_type(x: jax.Array) -> jax.Array:
    """Convert float64 and 8-bit floats to float32, so that they still round only once."""
    return x if x.dtype.itemsize in (2, 4) else widen(x)


def _either(
    platform: str, choice: Backends, kernel: Callable[..., Result], in_xla: Callable[..., Result]
) -> Callable[..., Result]:
    """Make a function that runs `kernel` on one platform, and `in_xla` on the others."""

    def run(*arguments: object) -> Result:
        forms = {platform: lambda: kernel(*arguments), "default": lambda: in_xla(*arguments)}
        return platforms.on_platforms(**forms)

    return kernel if choice.named else run
