"""Which of a model's tensors to quantize, in what blocks, and in whose convention."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numfmt.checkpoints.containers.folder import fetch
from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.conventions import (
    compressed_tensors,
    compressed_tensors_writing,
    ggml,
    loaders,
    own,
    roles,
)
from numfmt.checkpoints.exporting import COMPANIONS
from numfmt.checkpoints.reading import Checkpoint
from numfmt.formats import IntFormat
from numfmt.formats.registry import E2M1, E4M3, E8M0
from numfmt.quant import Scheme, get_scheme

STANDARD_BLOCKS = 128, 64, 32, 16
GGUF = "gguf"
_FLOATS = "F64", "F32", "F16", "BF16"


@dataclasses.dataclass(frozen=True)
class Targets:
    """What a model is to be rounded to.

    Attributes:
      schemes: all that the weights may take.
      block_is_chosen: whether the caller named the blocks, which then may not shrink.
      activations: the scheme of the layers' inputs.
      static: whether those inputs take calibrated scales.
      embeddings: the scheme of the embedding and the output head, if they are to be rounded.
      may_rotate: whether layers will rotate their inputs if the convention is our own.
      gguf: whether the output is a GGUF file.
    """

    schemes: tuple[Scheme, ...]
    block_is_chosen: bool = False
    activations: Scheme | None = None
    static: bool = False
    embeddings: Scheme | None = None
    may_rotate: bool = False
    gguf: bool = False


class WeightShapes(NamedTuple):
    """What a convention must hold: each weight's count of inputs, and how the weights are stored.

    Attributes:
      transposed: whether they are `[in, out]`.
      stacked: whether there are also stacks of experts, each in one tensor.
    """

    widths: Mapping[str, int]
    transposed: bool
    stacked: bool = False


class Fit(NamedTuple):
    """A convention's name, the schemes as its loaders need them, and notes for the report."""

    tool: str
    schemes: tuple[Scheme, ...]
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class Selection:
    """What happens to each tensor of a checkpoint.

    Attributes:
      folder: where the model's other files are; None for a lone file.
      config: the parsed `config.json` in that folder, or an empty one.
      schemes: those of the targets, with blocks that suit the model.
      tool: the name of the convention to write.
      axis: the contracted axis of the `weights`, which are the tensors to quantize.
      left_alone: the reason for each tensor that stays as it is.
      embeddings: the scheme of each embedding and output head that is to be rounded too.
      stacks: the contracted axis of each stack of experts.
    """

    checkpoint: Checkpoint
    folder: Path | None
    config: Mapping[str, Any]
    schemes: tuple[Scheme, ...]
    tool: str
    axis: int
    weights: list[str]
    left_alone: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    embeddings: dict[str, Scheme] = dataclasses.field(default_factory=dict)
    stacks: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def shapes(self) -> WeightShapes:
        matrices = (name for name in self.weights if name not in self.stacks)
        widths = {name: self.checkpoint.entries[name].shape[self.axis] for name in matrices}
        return WeightShapes(widths, self.axis == 0, bool(self.stacks))

    def scheme_for(self, weight: str, scheme: Scheme) -> Scheme:
        width = self.checkpoint.entries[weight].shape[self.stacks.get(weight, self.axis)]
        return ggml.fitted(scheme, width) if self.tool == GGUF else scheme


def select(checkpoint: Checkpoint, targets: Targets, transposed: Collection[str] = ()) -> Selection:
    """Decide what happens to each tensor of a checkpoint that is not quantized.

    `transposed` names the model types that store `[in, out]`, beside those that `roles` knows.
    """
    source = checkpoint.source
    if checkpoint.config is not None or checkpoint.assemblies:
        raise ValueError(f"{source} is already quantized; start from the original weights")
    folder = None if Path(source).is_file() else fetch(source, *COMPANIONS)
    config = {}
    if folder is not None and (folder / "config.json").is_file():
        config = checkpoint.read_json(folder / "config.json")
    axis = 0 if config.get("model_type") in (*roles.TRANSPOSED, *transposed) else 1
    reasons = _reasons(checkpoint.entries)
    widths = {n: e.shape[axis] for n, e in checkpoint.entries.items() if reasons[n] is None}
    if targets.gguf:
        selection = Selection(checkpoint, folder, config, targets.schemes, GGUF, axis, [*widths])
        return _for_gguf(selection, reasons, targets.embeddings)

    stacks = expert_axes(checkpoint.entries, config)
    reasons |= dict.fromkeys(stacks)
    tables = {}
    if targets.embeddings is not None:
        names = [name for name, why in reasons.items() if why in (roles.HEAD, roles.EMBEDDING)]
        if not names:
            raise ValueError(
                f"{source} has no embedding or output head for --embeddings to quantize"
            )
        tables = dict.fromkeys(names, targets.embeddings)

    tool, schemes, notes = fit(targets, WeightShapes(widths, axis == 0, bool(stacks)))
    if tool == compressed_tensors.NAME:  # which has no short last block
        for block in (each.block for each in schemes if isinstance(each.block, int)):
            odd = [name for name, width in widths.items() if width % block]
            if odd and targets.block_is_chosen:
                raise ValueError(
                    f"compressed-tensors needs the block to divide each width, and {block} "
                    f"does not divide the {widths[odd[0]]} of {odd[0]}; leave out --block"
                )
            reasons |= dict.fromkeys(odd, f"{block} does not divide its width")

    left_alone = {name: reason for name, reason in reasons.items() if reason and name not in tables}
    weights = [name for name, reason in reasons.items() if not reason]
    if not weights:
        listed = ", ".join(dict.fromkeys(left_alone.values())) or "it has no tensors"
        raise ValueError(f"{source} has no weight to quantize ({listed})")
    return Selection(
        checkpoint, folder, config, schemes, tool, axis, weights, left_alone, notes, tables, stacks
    )


def fit(targets: Targets, shapes: WeightShapes) -> Fit:
    """Pick the convention of a folder: compressed-tensors if it can hold the model, or our own."""
    causes = [_why_own(scheme, targets, shapes) for scheme in targets.schemes]
    cause = next(filter(None, causes), None)
    if cause is not None:
        return Fit(own.NAME, targets.schemes, [f"{cause}, so only numfmt reads this."])
    return _for_compressed_tensors(targets, shapes.widths)


def _reasons(entries: Mapping[str, Entry]) -> dict[str, str | None]:
    """Says why each tensor is left alone, or gives None for a weight to quantize."""
    reasons = {name: _why_not(entry) for name, entry in entries.items()}
    weights = [name for name, reason in reasons.items() if reason is None]
    if all(map(roles.is_in_tower, weights)):  # the tower is the whole model
        return reasons
    matrices = (name for name, entry in entries.items() if len(entry.shape) == 2)
    return reasons | dict.fromkeys(filter(roles.is_in_tower, matrices), roles.TOWER)


def _why_own(scheme: Scheme, targets: Targets, shapes: WeightShapes) -> str | None:
    """Says why this scheme needs our own convention, or gives None if compressed-tensors serves."""
    activations = targets.activations
    if shapes.transposed:
        return "compressed-tensors has no place for [in, out] weights"
    if shapes.stacked:
        return "compressed-tensors has no place for stacked experts"
    if targets.embeddings is not None:
        return "Quantized embeddings take numfmt's own convention"
    if compressed_tensors_writing.variant_for(scheme, activations) is None:
        return f"compressed-tensors has no place for this form of {scheme.name}"
    if activations is not None and not compressed_tensors_writing.has_activations(activations):
        return f"compressed-tensors has no place for {activations.name} activations"
    if targets.may_rotate and scheme.element.bits < 4:
        return f"{scheme.name} gains much from rotations (--no-rotate writes compressed-tensors)"
    for each in filter(None, [None if _is_widely_served(scheme) else scheme, activations]):
        if isinstance(each.block, int) and any(w % each.block for w in shapes.widths.values()):
            return f"compressed-tensors has no place for a short last block of {each.name}"
    answer = loaders.vllm_layer(scheme, activations, targets.static, is_expert=False)
    return answer.remark if answer.outcome == "misreads" else None


def _is_widely_served(scheme: Scheme) -> bool:
    """Says whether people pick it for other tools, so that its blocks give way to theirs."""
    if scheme.element == E4M3:
        return scheme.scale_format != E8M0
    return scheme.element in (IntFormat(4, signed=False), IntFormat(8), E2M1)


def _for_compressed_tensors(targets: Targets, widths: Mapping[str, int]) -> Fit:
    """Gives the schemes as that convention's loaders need them, and a note of each change."""
    schemes = [*targets.schemes]
    fitted = []
    notes = []
    if any(map(roles.is_expert, widths)) and not all(each.symmetric for each in schemes):
        notes.append("The scheme is symmetric: transformers reads no zero points for experts.")
        schemes = [get_scheme(each, symmetric=True) for each in schemes]
    for scheme in schemes:
        if isinstance(scheme.block, int):
            block = scheme.block if targets.block_is_chosen else _dividing_block(scheme, widths)
            if block != scheme.block:
                odd = next(w for w in widths.values() if w % scheme.block and w % block == 0)
                notes.append(
                    f"{scheme.name} has blocks of {block}: {scheme.block} does not divide {odd}."
                )
            scheme = get_scheme(scheme, block=block)
        fitted.append(scheme)
    return Fit(compressed_tensors.NAME, tuple(fitted), notes)


def _for_gguf(selection: Selection, reasons: dict[str, Any], given: Scheme | None) -> Selection:
    """As in llama.cpp, the output head takes 6 bits or more, and an embedding of its own the
    blocks' scheme."""
    entries, notes, first = selection.checkpoint.entries, [], selection.schemes[0]
    tables = [
        name
        for name, why in reasons.items()
        if why in (roles.HEAD, roles.EMBEDDING) and "wpe" not in name and "position" not in name
    ]
    # A source that is itself a GGUF file has its experts stacked.
    stacks = {name: 2 for name in entries if name.endswith("_exps.weight")}
    selection = dataclasses.replace(selection, weights=[*selection.weights, *stacks], stacks=stacks)
    reasons = reasons | dict.fromkeys(stacks)
    head, ends = max(first, get_scheme("q6_k"), key=lambda each: each.element.bits), {}
    wanted = {
        (each, entries[name].shape[stacks.get(name, selection.axis)])
        for name in selection.weights
        for each in selection.schemes
    }
    for name in tables:
        scheme = given or (head if reasons[name] == roles.HEAD or len(tables) == 1 else first)
        ends[name] = ggml.fitted(scheme, width := entries[name].shape[1])
        wanted |= {(scheme, width)} if given else set()
    for scheme, width in sorted(wanted, key=str):
        if (used := ggml.fitted(scheme, width)) != scheme:
            notes.append(
                f"{scheme.name} does not divide a width of {width}, so those are {used.name}."
            )
    left_alone = {name: why for name, why in reasons.items() if why and name not in tables}
    return dataclasses.replace(selection, left_alone=left_alone, notes=notes, embeddings=ends)


def expert_axes(entries: Mapping[str, Entry], config: Mapping[str, Any]) -> dict[str, int]:
    """The contracted axis of each stack of experts. Tools store them either way round."""
    hidden = (config.get("text_config") or config).get("hidden_size")
    names = [
        n
        for n, e in entries.items()
        if "experts" in n and len(e.shape) == 3 and e.dtype in _FLOATS and "bias" not in n
    ]

    def told_by_shape(name: str) -> int | None:
        sizes, role = (
            entries[name].shape[1:],
            re.search(r"(down|w2|wo)|gate|up|w1|w3|wi", name.rpartition("experts")[2]),
        )
        if role is None or sizes.count(hidden) != 1:
            return None
        return 2 - sizes.index(hidden) if role[1] else 1 + sizes.index(hidden)

    found = {name: told_by_shape(name) for name in names}
    usual = {*found.values()} - {None}
    if len(usual) != 1 and (unclear := [name for name in names if not found[name]]):
        raise ValueError(
            f"neither the config nor the shapes tell which axis of the experts {unclear[0]} "
            "is contracted"
        )
    return {name: axis or next(iter(usual)) for name, axis in found.items()}  # type: ignore[misc]


def _why_not(entry: Entry) -> str | None:
    if len(entry.shape) != 2 or not entry.size:
        return "not a matrix"
    if entry.dtype not in _FLOATS:
        return f"of type {entry.dtype}"
    module = entry.name.removesuffix(".weight")
    if module == entry.name:
        return "not a layer's weight"
    return roles.role_of(module)


def _dividing_block(scheme: Scheme, widths: Mapping[str, int]) -> int:
    """Gives an integer scheme the largest standard block that divides the widths."""
    assert isinstance(scheme.block, int)
    if not isinstance(scheme.element, IntFormat):
        return scheme.block
    regular = [width for width in widths.values() if width % STANDARD_BLOCKS[-1] == 0]
    blocks = [scheme.block, *(block for block in STANDARD_BLOCKS if block < scheme.block)]
    return next(block for block in blocks if all(width % block == 0 for width in regular))
