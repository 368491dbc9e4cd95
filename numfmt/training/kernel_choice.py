"""The choice between the kernels and XLA for a training product."""

import jax
import jax.numpy as jnp

from numfmt.native import library
from numfmt.ops import backends as table
from numfmt.ops import scaled_native
from numfmt.ops.choice import Implementation
from numfmt.ops.gpu import admission
from numfmt.ops.gpu.kernel import Kernel
from numfmt.quant import platforms
from numfmt.training import casting, native_passes
from numfmt.training.backends import XLA, Backends
from numfmt.training.block_kernels import BlockCast
from numfmt.training.casting import Use
from numfmt.training.casts import follows_from_maxima
from numfmt.training.fp8_kernels import Fp8Product
from numfmt.training.recipes import AXES, PRODUCTS, Recipe


def choose(
    wanted: Implementation | None, x: jax.Array, w: jax.Array, dtype: jnp.dtype, recipe: Recipe
) -> Backends:
    """Choose the kernels that `x @ w` may use, on each platform that it might be lowered for."""
    name = wanted and table.named(wanted).name
    on_cpu = platforms.likely_platform((x, w)) == "cpu"
    if name == "xla":
        return XLA
    if name == "native":
        obstacle = _why_not_native(recipe) or library.why_not()
        if obstacle or not on_cpu:
            raise _refusal(name, obstacle or "the operands are not on a cpu device")
        return Backends(native=True, named=True)
    if name in ("pallas", "interpret"):
        shape = (*x.shape[-2:], w.shape[-1])
        if obstacle := _why_not_for_gpu(x, w, dtype) or _why_none_serves(name, recipe, shape):
            raise _refusal(name, obstacle)
        return Backends(gpu=name, named=True)
    if name is not None:
        raise _refusal(name, "it has no training kernels")

    possible = platforms.possible_platforms((x, w))
    has_gpu = "cuda" in possible and not _why_not_for_gpu(x, w, dtype)
    return Backends(
        native="cpu" in possible and not library.why_not(warn=on_cpu),
        gpu="pallas" if has_gpu else None,
        device=platforms.likely_device((x, w)) if has_gpu else None,
    )


def block_casts(recipe: Recipe) -> list[BlockCast]:
    """List the block-scaled casts that serve a recipe's roles."""
    by_role = (
        [Use(cast, AXES[role][name]) for name, cast in recipe._casts(role).items()] for role in AXES
    )
    return [kernel for uses in by_role if (kernel := BlockCast.of(uses))]


def _why_not_for_gpu(x: jax.Array, w: jax.Array, dtype: jnp.dtype) -> str | None:
    shape = (*x.shape[-2:], w.shape[-1])
    if {x.dtype, w.dtype, dtype} != {jnp.dtype(jnp.bfloat16)}:
        return "the kernels take and return bfloat16"
    if x.ndim > 2 or not all(shape) or max(x.size, w.size, shape[0] * shape[2]) > 2**31:
        return f"the kernels take unbatched matrices of 1 to 2^31 values, not {shape}"
    return None


def _why_none_serves(name: str, recipe: Recipe, shape: tuple[int, ...]) -> str | None:
    kernels: list[Kernel | None] = [*block_casts(recipe)]
    for product, roles in PRODUCTS.items():
        a, b = (getattr(recipe._casts(role).get(product), "scheme", None) for role in roles)
        kernels.append(a and b and Fp8Product.of(a, b))
    answers = [admission.consult(each, shape, name, True) for each in kernels if each]  # type: ignore[arg-type]
    if not answers:
        return "the kernels take FP8 scaled per tensor or per 128, MXFP8, MXFP4 and NVFP4"
    return str(answers[0]) if all(isinstance(each, str) for each in answers) else None


def _why_not_native(recipe: Recipe) -> str | None:
    for product, roles in PRODUCTS.items():
        schemes = []
        for role in roles:
            cast = recipe._casts(role).get(product)
            if cast is None or cast.scheme is None or not follows_from_maxima(cast.scheme):
                return f"the kernels do not cast the {role} of the {product} product to {cast}"
            copy = casting.copy_for(Use(cast, AXES[role][product]))
            if obstacle := native_passes.why_not((copy,)):
                return f"for the {role} of the {product} product, {obstacle}"
            schemes.append(cast.scheme)
        if obstacle := scaled_native.why_not(*schemes):
            return f"for the {product} product, {obstacle}"
    return None


def _refusal(name: Implementation | None, obstacle: str) -> ValueError:
    return ValueError(f"implementation={name!r} cannot run: {obstacle}")
