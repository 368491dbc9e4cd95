"""Where the casts and the products of a training step run: in XLA, or in CPU or GPU kernels.

Every back end gives the same types, so the platform that a step is lowered for picks among them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax

from numfmt.ops import Choice, scaled, scaled_native
from numfmt.quant import QArray, platforms
from numfmt.training import fp8_kernels, native_passes, passes
from numfmt.training.passes import Copy

Result = TypeVar("Result")


class Backends(NamedTuple):
    """The kernels that a product uses in place of XLA.

    Attributes:
      native: whether a CPU runs the native kernels, for the casts and products that they take.
      family: the name of the GPU kernels that serve the recipe, or None for XLA.
      kernels: the settings of those GPU kernels.
      named: whether the caller named the back end, which then runs on any platform.
    """

    native: bool = False
    family: str | None = None
    kernels: Choice = Choice("xla", "no kernel serves the recipe")
    named: bool = False


XLA = Backends()
PER_TENSOR = "fp8_training", "fp8_forward"  # the families that cast with one scale
SMALL_SCALES = "mxfp8_training", "nvfp4_training"  # those whose cast also chooses the scales


def maxima(x: jax.Array, copies: tuple[Copy, ...], choice: Backends) -> tuple[jax.Array, ...]:
    """Run `passes.maxima`."""
    in_xla = functools.partial(passes.maxima, x, copies)
    if not choice.native or native_passes.why_not(copies):
        return in_xla()
    return _on("cpu", choice, functools.partial(native_passes.maxima, x, copies), in_xla)


def encoded(
    x: jax.Array,
    copies: tuple[Copy, ...],
    factors: Sequence[jax.Array],
    seeds: Sequence[jax.Array | None],
    choice: Backends,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Run `passes.encoded`."""
    in_xla = functools.partial(passes.encoded, x, copies, factors, seeds)
    if choice.family in PER_TENSOR:
        kernel = functools.partial(fp8_kernels.encoded, x, copies, factors[0], choice.kernels)
        return on_gpu(choice, kernel, in_xla)
    if not choice.native or native_passes.why_not(copies):
        return in_xla()
    natively = functools.partial(native_passes.encoded, x, copies, factors, seeds)
    return _on("cpu", choice, natively, in_xla)


def multiply(
    a: scaled.Operand, b: scaled.Operand, dtype: jax.typing.DTypeLike, choice: Backends
) -> jax.Array:
    """Multiply `[M, K]` by `[K, N]` with float32 sums, and convert the result to `dtype`."""

    def in_xla() -> jax.Array:
        return scaled.xla_product(a, b).astype(dtype)

    if not (isinstance(a, QArray) and isinstance(b, QArray) and a.size and b.size):
        return in_xla()
    if choice.family and choice.family not in SMALL_SCALES:
        interpret = choice.kernels.implementation == "interpret"
        kernel = functools.partial(scaled.kernel_product, a, b, choice.kernels._config, interpret)
        return on_gpu(choice, kernel, in_xla)
    if not choice.native or scaled_native.why_not(a.scheme, b.scheme):
        return in_xla()
    return _on("cpu", choice, lambda: scaled_native.product(a, b).astype(dtype), in_xla)


def on_gpu(choice: Backends, kernel: Callable[[], Result], in_xla: Callable[[], Result]) -> Result:
    """Run a GPU kernel, or its XLA form if the program is lowered for some other platform."""
    return _on("cuda", choice, kernel, in_xla)


def _on(
    platform: str, choice: Backends, kernel: Callable[[], Result], in_xla: Callable[[], Result]
) -> Result:
    if choice.named:
        return kernel()
    return platforms.on_platforms(**{platform: kernel, "default": in_xla})
