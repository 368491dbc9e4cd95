"""Any checkpoint, read a tensor at a time as arrays and `QArray`s."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numfmt.checkpoints import conventions, sources
from numfmt.checkpoints.containers.folder import ReadJson, Source, read_json
from numfmt.checkpoints.containers.safetensors_file import DTYPES
from numfmt.checkpoints.conventions import assembly, ggml, own, transforms
from numfmt.checkpoints.conventions.own import Tensor
from numfmt.checkpoints.conventions.tool import Declared, Module, Tool
from numfmt.checkpoints.faults import interpreting
from numfmt.quant.qarray import with_rotation

Wanted = Callable[[str], bool]


class Assembly(NamedTuple):
    """How one value is made: `build` takes the stored tensors that `parts` names, by role."""

    convention: str
    parts: Mapping[str, str]
    build: Callable[[Mapping[str, np.ndarray]], Tensor]
    declared: Declared = Declared()


def _rotated(
    build: Callable[..., Tensor], block: int | None, parts: Mapping[str, np.ndarray]
) -> Tensor:
    q = build({role: part for role, part in parts.items() if role != "rotation"})
    q = with_rotation(q, q.shape[-1] if block is None else block)
    if "rotation" in parts:
        transforms.check_matrix(parts["rotation"], q.rotation)
    return q


class Checkpoint:
    """What a source holds, found from its headers alone.

    `read_json` reads the config files. A caller that needs them too gives one that remembers them.
    """

    def __init__(
        self, source: Source, where: Wanted | None = None, read_json: ReadJson = read_json
    ) -> None:
        self.source = source
        self.read_json = read_json
        self.paths = sources.shards(source, *conventions.SIDE_FILES)
        self.wants = where or (lambda _: True)
        self.listing = sources.listing(source, self.paths)
        self.entries, self.metadata = self.listing.entries, self.listing.metadata
        self.assemblies: dict[str, Assembly] = {}
        self.tree: dict[str, Any] | None = None  # the nesting, if `save` stored one
        self._dtypes: dict[str, str] = {}
        ours = [path for path in self.paths if own.NAME in self.metadata[path]]
        first = self.metadata[self.paths[0]]
        alone = (ours and Path(source).is_file()) or first.get("format") == "gguf"
        folder = self.paths[0].parent
        self.config = None if alone else conventions.quantization_config(folder, first, read_json)
        self.tool: Tool | None = None
        if self.config is not None:
            with self._blaming(next(iter(self._stems()), None)):
                self.tool = conventions.checked_tool(self.config)
        if ours:
            for path in ours:
                self._find_ours(path)
        elif "ggml_type" in first or first.get("format") == "gguf":
            self._find_gguf(first)
        else:
            self._find_foreign()

    @property
    def nbytes(self) -> int:
        """The bytes of all tensors, as they are stored."""
        return sum(entry.size for entry in self.entries.values())

    def tensors(self, where: Wanted | None = None) -> Iterator[tuple[str, Tensor]]:
        """One at a time, each as soon as its parts have been read."""
        homes = {
            stored: (name, role)
            for name, each in self.assemblies.items()
            for role, stored in each.parts.items()
        }
        waiting: dict[str, dict[str, np.ndarray]] = {}

        def wanted(stored: str) -> bool:
            return (where or self.wants)(homes.get(stored, (stored,))[0])

        for entry, tensor in self.listing.tensors(wanted):
            name, role = homes.get(entry.name, (entry.name, None))
            with self._blaming(name):
                if entry.name in self._dtypes:
                    tensor = own.retyped(np.asarray(tensor), self._dtypes[entry.name])
                if role is not None:
                    waiting.setdefault(name, {})[role] = sources.dense(tensor)
                    if len(waiting[name]) < len(self.assemblies[name].parts):
                        continue
                    tensor = self.assemblies[name].build(waiting.pop(name))
            yield name, tensor

    def _stems(self) -> dict[str, str]:
        """Gives the start of a weight's names, for each tensor that may hold its codes."""
        stems = {name: assembly.stem_of(e, self.entries) for name, e in self.entries.items()}
        return {name: stem for name, stem in stems.items() if stem is not None}

    def _find_ours(self, path: Path) -> None:
        with self._blaming(None):
            content = own.description(self.metadata[path])
            self._dtypes |= content["dtypes"]
            self.tree = content.get("tree")
            described = content["tensors"].items()
        for name, entry in described:
            with self._blaming(name):
                if missing := [
                    each for each in entry["parts"].values() if each not in self.entries
                ]:
                    raise ValueError(f"it lacks the tensor {missing[0]}")
                said = conventions.declared(
                    self.config, Module(name.removesuffix(".weight"), {}, {})
                )
                build = functools.partial(own.assembled, entry)
                self.assemblies[name] = Assembly(own.NAME, entry["parts"], build, said)

    def _find_gguf(self, metadata: Mapping[str, str]) -> None:
        for name, entry in self.entries.items():
            kind = ggml.type_of(entry, metadata)
            if kind is None or kind in DTYPES or not self.wants(name):
                continue
            parts, factor = {"codes": name}, name.removesuffix(".weight") + ".scale"
            if kind == "NVFP4" and factor in self.entries:
                parts["tensor_scale"] = factor
            build = functools.partial(ggml.built, kind)
            self.assemblies[name] = Assembly(f"gguf {kind}", parts, build)

    def _find_foreign(self) -> None:
        metadata = {key: value for each in self.metadata.values() for key, value in each.items()}
        for codes, stem in self._stems().items():
            if not self.wants(name := assembly.weight_name(stem, codes)):
                continue
            with self._blaming(name):
                module = Module(stem.removesuffix("."), self.entries, metadata)
                said = conventions.declared(self.config, module)
                found = assembly.recognised(
                    self.entries[codes], stem, self.entries, self.tool, said
                )
                if found is not None:
                    convention, parts = found
                    if name in self.entries and name != codes:
                        raise ValueError("it is stored both dense and quantized")
                    build = functools.partial(assembly.built, convention, said)
                    self.assemblies[name] = Assembly(convention.name, parts, build, said)
        self._find_rotations()
        taken = {stored for each in self.assemblies.values() for stored in each.parts.values()}
        left = [name for name in self.entries if name not in taken and self.wants(name)]
        if self.tool and (scale := assembly.orphan(left, self.tool)):
            with self._blaming(scale):
                raise ValueError("it is a scale, and its quantized weight is missing")

    def _find_rotations(self) -> None:
        if not any(transforms.online(self.config)):
            return
        matrices = (
            n for n, e in self.entries.items() if n.endswith(".weight") and len(e.shape) == 2
        )
        for name in dict.fromkeys([*self.assemblies, *matrices]):
            if name.endswith("_input.weight") or not self.wants(name):
                continue
            with self._blaming(name):
                if found := transforms.of_module(self.config, name.removesuffix(".weight")):
                    if name not in self.assemblies:
                        raise ValueError(f"{transforms.KEY} of a dense layer is not supported")
                    plain, (matrix, block) = self.assemblies[name], found
                    parts = {
                        **plain.parts,
                        **({"rotation": matrix} if matrix in self.entries else {}),
                    }
                    build = functools.partial(_rotated, plain.build, block)
                    self.assemblies[name] = plain._replace(parts=parts, build=build)

    def _blaming(self, name: str | None) -> AbstractContextManager[None]:
        return interpreting(f"{name} in {self.source}" if name else self.source)
