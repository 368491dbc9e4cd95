"""The lossless kernels of a model's linear layers."""

import collections
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from numfmt.lossless import Compressed, compress, stack
from numfmt.lossless.array import padded_alike
from numfmt.quant.where import predicate

_MOST_PADDING = 1.02


def lossless_kernels(
    model: nnx.Module, layout: Any, where: Any
) -> Callable[[str, Any], Compressed]:
    """Compress each chosen layer now, and return a function that hands them out by path."""

    def compressed(kernel: jax.Array) -> Compressed:
        if kernel.ndim == 2:
            return compress(kernel.T, layout).T
        return stack([*map(compressed, kernel)])

    layers = {"/".join(map(str, path)): layer for path, layer in nnx.iter_modules(model)}
    kernels = {
        name: compressed(layer.kernel[...])
        for name, layer in layers.items()
        if isinstance(layer, nnx.Linear) and predicate(where)(name)
    }
    shared = sharing_compilations(kernels)
    return lambda name, _: shared[name]


def sharing_compilations(kernels: dict[Any, Compressed]) -> dict[Any, Compressed]:
    """Pad kernels of one shape and nearly one size alike, so that their layers compile once."""
    groups: dict[Any, list[list[str]]] = collections.defaultdict(list)
    for name in sorted(kernels, key=lambda name: kernels[name].nbytes):
        alike = groups[jax.tree.structure(kernels[name]), kernels[name].shape]
        if not alike or kernels[name].nbytes > _MOST_PADDING * kernels[alike[-1][0]].nbytes:
            alike.append([])
        alike[-1].append(name)
    return {
        name: kernel
        for names in (names for alike in groups.values() for names in alike)
        for name, kernel in zip(names, padded_alike([kernels[n] for n in names]), strict=True)
    }
