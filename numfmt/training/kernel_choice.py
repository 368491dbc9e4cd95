"""The choice between the kernels and XLA for a training product."""

import jax
import jax.numpy as jnp

from numfmt.formats.registry import E4M3, E5M2
from numfmt.native import library
from numfmt.ops import backends as table
from numfmt.ops import scaled_native
from numfmt.ops.backends import pallas
from numfmt.ops.choice import Implementation
from numfmt.quant.platforms import is_traced, likely_platform
from numfmt.training import block_kernels, casting, native_passes, scales
from numfmt.training.backends import XLA, Backends
from numfmt.training.casting import Use
from numfmt.training.casts import Cast, follows_from_maxima, has_float32_scales
from numfmt.training.recipes import AXES, PRODUCTS, Recipe
from pallas_kernels.fp8.config import Config


def choose(
    wanted: Implementation | None, x: jax.Array, w: jax.Array, dtype: jnp.dtype, recipe: Recipe
) -> tuple[Backends, Backends]:
    """Choose how `x @ w` runs when it is differentiated, and how it runs when it is not."""
    name = wanted and table.named(wanted).name
    on_cpu = likely_platform((x, w)) == "cpu"
    if name == "xla":
        return XLA, XLA
    if name == "native":
        obstacle = _why_not_native(recipe) or library.why_not()
        if obstacle or not on_cpu:
            raise _refusal(name, obstacle or "the operands are not on a cpu device")
        return (Backends(native=True, named=True),) * 2
    if name not in (None, "pallas", "interpret"):
        raise _refusal(name, "it has no training kernels")

    family = _family(recipe)
    differentiated = _gpu_kernels(name, family, x, w, dtype)
    forward_only = differentiated
    if family == "fp8_training":
        forward_only = _gpu_kernels(name, "fp8_forward", x, w, dtype)
    native = name is None and on_cpu and not library.why_not(warn=True)
    return differentiated._replace(native=native), forward_only._replace(native=native)


def _gpu_kernels(
    wanted: Implementation | None, family: str | None, x: jax.Array, w: jax.Array, dtype: jnp.dtype
) -> Backends:
    shape = (*x.shape[-2:], w.shape[-1])
    obstacle = None
    if wanted is None and not is_traced((x, w)) and likely_platform((x, w)) != "cuda":
        obstacle = "the operands are not on a GPU"
    elif family is None:
        obstacle = "the kernels take FP8 scaled per tensor or per 128, MXFP8 and NVFP4"
    elif {x.dtype, w.dtype, dtype} != {jnp.dtype(jnp.bfloat16)}:
        obstacle = "the kernels take and return bfloat16"
    elif x.ndim > 2 or not all(shape) or max(x.size, w.size, shape[0] * shape[2]) > 2**31:
        obstacle = f"the kernels take unbatched matrices of 1 to 2^31 values, not {shape}"
    problem = str(family), shape, Config()
    answer = obstacle or pallas.consult(wanted or "pallas", wanted is not None, *problem)
    if not isinstance(answer, str):
        return Backends(family=family, kernels=answer, named=wanted is not None)
    if wanted:
        raise _refusal(wanted, answer)
    return XLA


def _family(recipe: Recipe) -> str | None:
    """Name the GPU kernels that serve all six operands of a recipe, if any do."""
    families = set()
    for role, axes in AXES.items():
        casts = recipe._casts(role)
        if len(casts) < 2 or not all(follows_from_maxima(cast.scheme) for cast in casts.values()):
            return None
        uses = [Use(casts[product], axis) for product, axis in axes.items()]
        families.add(block_kernels.family(uses) or _fp8_family(*casts.values()))
    return families.pop() if len(families) == 1 else None


def _fp8_family(first: Cast, second: Cast) -> str | None:
    schemes = [cast.scheme for cast in (first, second) if cast.scheme]
    if not all(each.element in (E4M3, E5M2) and has_float32_scales(each) for each in schemes):
        return None
    if all(each.block in (128, (128, 128)) for each in schemes):
        return "fp8_block"  # which has a product, and leaves its casts to XLA
    plain = first == second and first.rounding == "nearest_even" and first.hadamard is None
    return "fp8_training" if plain and scales.marks_infinity(first) else None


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
