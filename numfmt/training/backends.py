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
from numfmt.ops.gpu import admission
from numfmt.ops.gpu.kernel import Kernel
from numfmt.quant import QArray, dequantize, platforms
from numfmt.training import fp8_kernels, native_passes, passes, shards
from numfmt.training.fp8_kernels import Fp8Cast, Fp8Product
from numfmt.training.passes import Copy

Result = TypeVar("Result")


class Backends(NamedTuple):
    """The kernels that a product uses in place of XLA.

    Attributes:
      native: whether a CPU runs the native kernels, for the casts and products that they take.
      gpu: `"pallas"` or `"interpret"`, for those that a GPU kernel takes; or None.
      device: where the operands lie, on which such a kernel is checked at its first use.
      named: whether the caller named the back end, which then runs on any platform.
      accumulator: the one that is emulated in place of any back end's product, or None.
    """

    native: bool = False
    gpu: str | None = None
    device: Any = None
    named: bool = False
    accumulator: Any = None

    def settings(self, kernel: Kernel | None, shape: tuple[int, ...]) -> Choice | None:
        """Return a GPU kernel's settings, or None if it is not to run."""
        if self.gpu is None or kernel is None:
            return None
        answer = admission.consult(kernel, shape, self.gpu, self.named, self.device)  # type: ignore[arg-type]
        return None if isinstance(answer, str) else answer


XLA = Backends()


def maxima(x: jax.Array, copies: tuple[Copy, ...], choice: Backends) -> tuple[jax.Array, ...]:
    """Run `passes.maxima`."""
    x = _in_a_kernels_type(x)
    if not choice.native or native_passes.why_not(copies):
        return passes.maxima(x, copies)
    measure = by_platform(choice, passes.maxima, cpu=native_passes.maxima)
    return shards.maxima(measure, x, copies, choice.named)


def encoded(
    x: jax.Array,
    copies: tuple[Copy, ...],
    factors: Sequence[jax.Array],
    seeds: Sequence[jax.Array | None],
    choice: Backends,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Run `passes.encoded`. Copies that differ in their factors must have no `choice.gpu`."""
    x = _in_a_kernels_type(x)
    kernels: dict[str, Callable] = {}
    if settings := choice.settings(Fp8Cast.of(copies), (*x.shape, x.shape[1])):
        kernels["cuda"] = functools.partial(fp8_kernels.encoded, choice=settings)
    if choice.native and not native_passes.why_not(copies):
        kernels["cpu"] = native_passes.encoded
    if not kernels:
        return passes.encoded(x, copies, factors, seeds)
    encode = by_platform(choice, passes.encoded, **kernels)
    return shards.encoded(encode, x, copies, factors, seeds, choice.named)


def multiply(
    a: scaled.Operand, b: scaled.Operand, dtype: jax.typing.DTypeLike, choice: Backends
) -> jax.Array:
    """Multiply `[M, K]` by `[K, N]` with float32 sums, and convert the result to `dtype`."""
    if choice.accumulator is not None:
        return emulated.product(a, b, choice.accumulator).astype(dtype)
    kernels: dict[str, Callable] = {}
    if isinstance(a, QArray) and isinstance(b, QArray) and a.size and b.size:
        if settings := choice.settings(Fp8Product.of(a.scheme, b.scheme), (*a.shape, b.shape[1])):
            kernels["cuda"] = functools.partial(_fp8_product, settings=settings)
        if choice.native and not scaled_native.why_not(a.scheme, b.scheme):
            kernels["cpu"] = scaled_native.product
    on_shard = by_platform(choice, scaled.xla_product, **kernels)
    portable = None if choice.named else scaled.xla_product
    return shards.product(on_shard, a, b, portable).astype(dtype)


def multiply_by_decoded(dy: jax.Array, w: QArray, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Multiply dense `[M, N]` by the values of `[N, K]`, whose blocks run along any axis.

    Each shard decodes for itself, so that a gather still moves codes.
    """

    def decoded(dy: jax.Array, w: QArray) -> jax.Array:
        return scaled.xla_product(dy, dequantize(w, dy.dtype))

    return shards.product(decoded, dy, w, portable=decoded).astype(dtype)


def by_platform(
    choice: Backends, in_xla: Callable[..., Result], **kernels: Callable[..., Result]
) -> Callable[..., Result]:
    """Make a function that runs each kernel on its platform, and `in_xla` on the others."""
    if choice.named and kernels:
        (kernel,) = kernels.values()
        return kernel

    def run(*arguments: object) -> Result:
        forms = {**kernels, "default": in_xla}
        bound = {name: functools.partial(form, *arguments) for name, form in forms.items()}
        return platforms.on_platforms(**bound)

    return run


def _fp8_product(a: QArray, b: QArray, settings: Choice) -> jax.Array:
    interpret = settings.implementation == "interpret"
    return scaled.kernel_product(a, b, settings._config, interpret).astype(jnp.float32)


def _in_a_kernels_type(x: jax.Array) -> jax.Array:
    """Convert float64 and 8-bit floats to float32, so that they still round only once."""
    return x if x.dtype.itemsize in (2, 4) else widen(x)
