"""The table of GPU kernels, which tuning and `make gpu` go through.

A kernel's first use gets the same objects, from the code that launches it.
"""

import dataclasses

from numfmt.ops.backends import weight_kernels
from numfmt.ops.gpu.kernel import Kernel
from numfmt.training import fp8_kernels, kernel_choice, presets
from pallas_kernels import architectures

_BLOCK_RECIPES = presets.MXFP8Scaling(), presets.MXFP4Scaling(), presets.NVFP4Scaling()
TUNED: tuple[Kernel, ...] = (
    *weight_kernels.TUNED,
    *fp8_kernels.KERNELS,
    *(cast for recipe in _BLOCK_RECIPES for cast in kernel_choice.block_casts(recipe)),
)
UNTUNED: tuple[Kernel, ...] = weight_kernels.UNTUNED


def tuned(architecture: int) -> dict[str, Kernel]:
    """Return the kernels that tuning times on this GPU, by name."""
    return {each.name: each for each in TUNED if not each.why_not_on(architecture)}


def checked(architecture: int) -> dict[str, Kernel]:
    """Return all that run on this GPU. Hopper can also check the other GPUs' `mma` body."""
    others = [*UNTUNED]
    if architecture == architectures.HOPPER:
        others += [dataclasses.replace(each, portable=True) for each in weight_kernels.TUNED]
    return tuned(architecture) | {each.name: each for each in others}
