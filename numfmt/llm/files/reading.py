"""A checkpoint's tensors, under a decoder's own names. Linear weights are `[out, in]`."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt import lossless
from numfmt.checkpoints import sources
from numfmt.checkpoints.finite import check_finite
from numfmt.checkpoints.reading import Checkpoint
from numfmt.llm.config import Config
from numfmt.llm.files import extras
from numfmt.llm.files.naming import EMBEDDING, HEAD, Naming
from numfmt.quant import QArray, stack

_FLOATS = jnp.bfloat16, jnp.float16, jnp.float32


class Part(NamedTuple):
    """Of one block, or of the rest. `inputs` has `QuantizedLinear`'s options, by weight."""

    tensors: dict[str, Any]
    inputs: dict[str, dict[str, Any]]
    cache_scales: list[Any]


class Reader:
    """`read` takes a pass over the files, and `part` hands out what it found."""

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self.checkpoint, self.stored = checkpoint, {*checkpoint.entries, *checkpoint.assemblies}
        self.naming, self.found = Naming(config, self.stored), dict[Any, dict[str, Any]]()
        self.config = self._with_stored_head(config)

    def read(self, blocks: Any) -> None:
        """`blocks` may hold None, for what is in no block."""

        def wanted(name: str) -> bool:
            return self.naming.block_of(name) in blocks and self.naming.is_used(name)

        for name, tensor in self.checkpoint.tensors(wanted):
            check_finite(name, sources.dense(tensor))
            self.found.setdefault(self.naming.block_of(name), {})[name] = tensor

    def part(self, block: int | None, shapes: Mapping[str, tuple], layers: list[str]) -> Part:
        """`shapes` are those of the tensors that it needs, and `layers` its linear ones."""
        found, tensors, inputs = self.found.pop(block, {}), {}, {}
        names = {name: self.naming.stored(block, name) for name in shapes}
        if block is None and self.config.tie_word_embeddings:
            head = found.pop(self.naming.stored(None, HEAD)[0], None)
            if head is not None:  # safetensors keeps either name of a shared tensor
                found.setdefault(names[EMBEDDING][0], head)
        if missing := [each for stored in names.values() for each in stored if each not in found]:
            raise ValueError(
                f"{self.checkpoint.source} lacks {len(missing)} tensors, such as {missing[0]}"
            )
        for name, stored in names.items():
            flipped = (
                name.removesuffix(".weight") in layers
                and block is not None
                and self.naming.architecture.transposed
            )
            shape = shapes[name][len(shapes[name]) > 2 :]
            each = [_checked(n, found.pop(n), shape[::-1] if flipped else shape) for n in stored]
            tensors[name] = (
                stacked(each) if len(shapes[name]) > 2 else each[0].T if flipped else each[0]
            )
            assemblies = self.checkpoint.assemblies
            options = [
                extras.input_rounding(n, assemblies[n].declared, found)
                for n in stored
                if n in assemblies
            ]
            # As servers do, give all experts the largest of their scales.
            inputs[name] = max(options, key=lambda o: np.max(o.get("input_scale") or 0), default={})
        for layer in layers:  # AutoGPTQ gives every layer a bias, whatever the config says
            biases = [
                found.pop(n) for n in self.naming.stored(block, f"{layer}.bias") if n in found
            ]
            if any(bias.any() for bias in biases):
                tensors[f"{layer}.bias"] = stacked(biases) if len(biases) > 1 else biases[0]
        scales = [] if block is None else extras.cache_scales(self.naming.prefix(block), found)
        extras.check_leftovers(self.checkpoint.source, found)
        return Part(tensors, inputs, scales)

    def _with_stored_head(self, config: Config) -> Config:
        """Untied, if a stored head differs from the embedding."""
        names = {self.naming.stored(None, name)[0] for name in (HEAD, EMBEDDING)}
        if not config.tie_word_embeddings or not names <= self.stored:
            return config
        first, second = (jax.tree.leaves(t) for _, t in self.checkpoint.tensors(names.__contains__))
        if len(first) == len(second) and all(map(np.array_equal, first, second)):
            return config
        warnings.warn(
            f"{self.checkpoint.source} sets tie_word_embeddings, but its {HEAD} differs from the "
            "embedding; the stored head is used",
            stacklevel=5,
        )
        return config.but(tie_word_embeddings=False)


def stacked(tensors: list[Any]) -> Any:
    if all(isinstance(each, QArray) for each in tensors):
        return stack(tensors)
    if (
        isinstance(tensors[0], lossless.Compressed)
        and len({*map(jax.tree.structure, tensors)}) == 1
    ):
        return lossless.stack(tensors)
    return np.stack([np.asarray(sources.dense(each)) for each in tensors])


def _checked(name: str, tensor: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(tensor, np.ndarray) and tensor.dtype not in _FLOATS:
        raise ValueError(
            f"{name} is {tensor.dtype} with no scales; BF16, F16 and F32 are supported"
        )
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tensor.shape}, but the config implies {shape}")
    return tensor
