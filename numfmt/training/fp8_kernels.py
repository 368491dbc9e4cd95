"""The `Kernel` objects of `pallas_kernels/fp8`: the cast under one scale, and the product."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.emulation.product import added_with_scale
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import E4M3, E5M2, native_dtype
from numfmt.native.launch import per_device
from numfmt.ops import scaled
from numfmt.ops.choice import Choice, Shape
from numfmt.ops.gpu.kernel import CardProduct, Kernel, Workload, dense_product, random_matrix
from numfmt.quant import QArray, Scheme, dequantize, get_scheme, quantize
from numfmt.training import passes
from numfmt.training.casts import has_float32_scales
from numfmt.training.passes import Copy
from pallas_kernels import architectures
from pallas_kernels.fp8.config import TILE, Config

WORKLOADS = tuple(Workload(size, size, (1024, 8192), calls=2) for size in (8192, 2048))
_PLAIN = Copy(1, E4M3, block=0, rounding="nearest_even", divides=False, marks_infinity=True)


class _OnHopper(Kernel):
    workloads = WORKLOADS

    def why_not_on(self, architecture: int) -> str | None:
        is_hopper = architecture == architectures.HOPPER
        return None if is_hopper else f"the {self.name} kernel needs a Hopper GPU"

    def default(self, shape: Shape, architecture: int) -> Config:
        return Config()


@dataclasses.dataclass(frozen=True)
class Fp8Cast(_OnHopper):
    """Casts a matrix to E4M3 or E5M2. It writes both copies, even if only one is `wanted`."""

    wanted: int = 2

    tolerance = 0.0

    @classmethod
    def of(cls, copies: tuple[Copy, ...]) -> "Fp8Cast | None":
        """Return the kernel for copies that share one factor, if it can make them."""
        element = copies[0].element
        is_plain = all(c == _PLAIN._replace(axis=c.axis, element=element) for c in copies)
        return cls(len(copies)) if is_plain and element in (E4M3, E5M2) else None

    @property
    def name(self) -> str:
        return "fp8_cast" if self.wanted == 2 else "fp8_forward_cast"

    def checked_shapes(self) -> Sequence[Shape]:
        return ((200, 648, 1),)

    def operands(self, shape: Shape, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return random_matrix(key, *shape[:2]) ** 5, jnp.float32(3)

    def run(self, x: jax.Array, w: jax.Array, config: Config | None, interpret: bool) -> Any:
        def in_format(element: Any) -> Any:
            copies = tuple(_PLAIN._replace(axis=a, element=element) for a in (1, 0)[: self.wanted])
            if config is None:
                return passes.encoded(x, copies, [w] * len(copies), [None] * len(copies))
            choice = Choice("interpret" if interpret else "pallas", "")
            return encoded(x, copies, [w], choice=choice)

        return in_format(E4M3), in_format(E5M2)


@dataclasses.dataclass(frozen=True)
class Fp8Product(_OnHopper):
    """Multiplies two FP8 matrices that have one scale each, or one for each of their `blocks`."""

    blocks: bool = False

    tolerance = 2.0**-6  # A sum of 4,096 positive products that is never promoted is 2^-4 off.

    @classmethod
    def of(cls, a: Scheme, b: Scheme) -> "Fp8Product | None":
        """Return the kernel for operands in these schemes, if there is one."""
        if not all(each.element in (E4M3, E5M2) and has_float32_scales(each) for each in (a, b)):
            return None
        if a.block == b.block == "tensor":
            return cls()
        return cls(blocks=True) if {a.block, b.block} <= {TILE, (TILE, TILE)} else None

    @property
    def name(self) -> str:
        return "fp8_block_product" if self.blocks else "fp8_product"

    def candidates(self, shape: Shape, architecture: int) -> list[Config]:
        return [Config(), Config(wide=False), Config(band=2)]

    def checked_shapes(self) -> Sequence[Shape]:
        return (200, 648, 264), (8, 4104, 8)

    def operands(self, shape: Shape, key: jax.Array) -> tuple[QArray, QArray]:
        rows, inputs, outputs = shape
        scheme = get_scheme("fp8-tensor", block=TILE if self.blocks else "tensor")
        x_key, w_key = jax.random.split(key)
        x, w = random_matrix(x_key, rows, inputs), random_matrix(w_key, outputs, inputs)
        return quantize(x, scheme, implementation="xla"), quantize(
            w, scheme, implementation="xla"
        ).T

    def run(self, x: QArray, w: QArray, config: Config | None, interpret: bool) -> jax.Array:
        if config is None:
            return scaled.xla_product(x, w).astype(jnp.bfloat16)
        return scaled.kernel_product(x, w, config, interpret)

    def reference(self, x: QArray, w: QArray) -> Any:
        return dense_product(dequantize(x), dequantize(w))

    def predicted(self, x: QArray, w: QArray, config: Config, product: CardProduct) -> jax.Array:
        """Promote each 128 products. The compiler fuses the second block scale with the sum."""
        (a, a_scale), (b, b_scale) = scaled.fp8_rows(x), scaled.fp8_rows(w.T)
        a, b = pad_axis(a, TILE), pad_axis(b, TILE)
        total = jnp.zeros((len(a), len(b)), jnp.float32)
        for step, start in enumerate(range(0, a.shape[1], TILE)):
            partial = product(a[:, start : start + TILE], b[:, start : start + TILE].T)
            if self.blocks:
                total = added_with_scale(
                    partial * a_scale[:, step, None], b_scale.T[step, None], total
                )
            else:
                total += partial
        return (total if self.blocks else total * (a_scale * b_scale)).astype(jnp.bfloat16)


KERNELS = Fp8Cast(), Fp8Cast(wanted=1), Fp8Product(), Fp8Product(blocks=True)


def encoded(
    x: jax.Array, copies: tuple[Copy, ...], factors: Sequence[jax.Array], *_: object, choice: Choice
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Run `passes.encoded`, for copies that `Fp8Cast` can make."""
    from pallas_kernels.fp8 import cast

    plain, transposed, seen = per_device(
        cast.cast_transpose,
        x,
        factors[0].reshape(()),
        dtype=native_dtype(copies[0].element),
        interpret=choice.implementation == "interpret",
    )
    by_axis = _unpadded(transposed, x.shape[::-1]), _unpadded(plain, x.shape)
    counts = jnp.stack([jnp.asarray(field, jnp.float32) for field in seen])
    return tuple(by_axis[copy.axis] for copy in copies), jnp.stack([counts] * len(copies))


def _unpadded(codes: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return codes.view(jnp.uint8)[: shape[0], : shape[1]]
