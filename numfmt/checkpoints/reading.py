"""`load`: any checkpoint, as arrays and `QArray`s."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints import declarations, foreign, native, sources
from numfmt.checkpoints.conventions import GGUF_LAYOUTS
from numfmt.checkpoints.declarations import Declared
from numfmt.checkpoints.faults import interpreting
from numfmt.checkpoints.headers import DTYPES
from numfmt.checkpoints.native import Tensor
from numfmt.checkpoints.sources import Source

Where = Callable[[str], bool]


class Assembly(NamedTuple):
    """How one value is made: `build` takes the stored tensors that `parts` names, by role."""

    convention: str
    parts: Mapping[str, str]
    build: Callable[[Mapping[str, np.ndarray]], Tensor]
    declared: Declared = Declared()


def load(source: Source, *, where: Where | None = None) -> dict[str, Tensor]:
    """Read a safetensors or GGUF file, a model's folder or a hub name.

    A quantized weight comes as one `QArray` of `[out, in]`, with the stored codes and scales,
    under the name that it would have if it were dense. Other tensors are JAX arrays, or NumPy
    arrays if JAX would narrow their type.

    Args:
      source: the convention is recognised from its config, metadata and tensor names.
      where: called with each name; says whether to read that tensor.
    """
    return {name: _on_device(tensor) for name, tensor in Checkpoint(source, where).tensors()}


def _on_device(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, np.ndarray):
        return tensor
    kept = jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype
    return jnp.asarray(tensor) if kept and "float6" not in tensor.dtype.name else tensor.copy()


class Checkpoint:
    """What a source holds, found from its headers alone."""

    def __init__(self, source: Source, where: Where | None = None) -> None:
        self.source, self.paths = source, sources.shards(source, *declarations.SIDE_FILES)
        self.wants = where or (lambda _: True)
        self.entries, self.metadata = sources.listing(source, self.paths)
        self.assemblies: dict[str, Assembly] = {}
        self._dtypes: dict[str, str] = {}
        own = [path for path in self.paths if native.TOOL in self.metadata[path]]
        first = self.metadata[self.paths[0]]
        alone = Path(source).is_file() and (own or first.get("format") == "gguf")
        folder = self.paths[0].parent
        self.config = None if alone else declarations.quantization_config(folder, first)
        self.tool: str | None = self.config and self.config["quant_method"]  # type: ignore[assignment]
        if own:
            for path in own:
                self._find_ours(path)
        elif "ggml_type" in first or first.get("format") == "gguf":
            self._find_gguf(first)
        else:
            self._find_foreign()

    def tensors(self, where: Where | None = None) -> Iterator[tuple[str, Tensor]]:
        """One at a time, each as soon as its parts have been read."""
        homes = {
            stored: (name, role)
            for name, assembly in self.assemblies.items()
            for role, stored in assembly.parts.items()
        }
        waiting: dict[str, dict[str, np.ndarray]] = {}

        def wanted(stored: str) -> bool:
            return (where or self.wants)(homes.get(stored, (stored,))[0])

        for path in self.paths:
            for entry, tensor in sources.stored_tensors(path, wanted):
                name, role = homes.get(entry.name, (entry.name, None))
                with self._blaming(name):
                    if entry.name in self._dtypes:
                        tensor = native.retyped(np.asarray(tensor), self._dtypes[entry.name])
                    if role is not None:
                        waiting.setdefault(name, {})[role] = sources.dense(tensor)
                        if len(waiting[name]) < len(self.assemblies[name].parts):
                            continue
                        tensor = self.assemblies[name].build(waiting.pop(name))
                yield name, tensor

    def _find_ours(self, path: Path) -> None:
        with self._blaming(None):
            content = native.description(self.metadata[path])
            self._dtypes |= content["dtypes"]
            described = content["tensors"].items()
        for name, entry in described:
            with self._blaming(name):
                if missing := [
                    each for each in entry["parts"].values() if each not in self.entries
                ]:
                    raise ValueError(f"it lacks the tensor {missing[0]}")
                said = declarations.declared(self.config, {}, name.removesuffix(".weight"))
                build = functools.partial(native.assembled, entry)
                self.assemblies[name] = Assembly(native.TOOL, entry["parts"], build, said)

    def _find_gguf(self, metadata: Mapping[str, str]) -> None:
        for name, entry in self.entries.items():
            kind = foreign.gguf_type(entry, metadata)
            if kind is None or kind in DTYPES or not self.wants(name):
                continue
            with self._blaming(name):
                if kind not in GGUF_LAYOUTS:
                    known = ", ".join(GGUF_LAYOUTS)
                    raise ValueError(f"its GGML type is {kind}; these are read: {known}")
            parts, factor = {"codes": name}, name.removesuffix(".weight") + ".scale"
            if GGUF_LAYOUTS[kind].scheme.two_level and factor in self.entries:
                parts["tensor_scale"] = factor
            build = functools.partial(foreign.built_from_gguf, kind)
            self.assemblies[name] = Assembly(f"gguf {kind}", parts, build)

    def _find_foreign(self) -> None:
        metadata = {key: value for each in self.metadata.values() for key, value in each.items()}
        stems = {name: foreign.stem_of(entry) for name, entry in self.entries.items()}
        if self.tool and self.tool not in declarations.READERS:
            with self._blaming(next((name for name in stems if stems[name] is not None), None)):
                known = ", ".join(declarations.READERS)
                raise ValueError(f"the quant_method {self.tool!r} is unknown; these are: {known}")
        for codes, stem in stems.items():
            if stem is None or not self.wants(name := foreign.weight_name(stem, codes)):
                continue
            with self._blaming(name):
                said = declarations.declared(self.config, metadata, stem.removesuffix("."))
                found = foreign.recognised(self.entries[codes], stem, self.entries, self.tool, said)
                if found is not None:
                    convention, parts = found
                    if name in self.entries and name != codes:
                        raise ValueError("it is stored both dense and quantized")
                    build = functools.partial(foreign.built, convention, said)
                    self.assemblies[name] = Assembly(convention.name, parts, build, said)
        taken = {stored for each in self.assemblies.values() for stored in each.parts.values()}
        left = [name for name in self.entries if name not in taken and self.wants(name)]
        if self.tool and (scale := foreign.orphan(left, self.tool)):
            with self._blaming(scale):
                raise ValueError("it is a scale, and its quantized weight is missing")

    def _blaming(self, name: str | None) -> AbstractContextManager[None]:
        return interpreting(f"{name} in {self.source}" if name else self.source)
