"""Which of a model's tensors to quantize, in what blocks, and in whose convention."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from numfmt.checkpoints.containers.folder import Source, fetch, read_json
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
class Selection:
    """`weights` are to be quantized along `axis`; `left_alone` says why each other one is not.

    `embeddings` has the scheme of each embedding and output head that is to be rounded too.
    """

    checkpoint: Checkpoint
    folder: Path | None
    schemes: tuple[Scheme, ...]
    tool: str
    axis: int
    weights: list[str]
    left_alone: dict[str, str]
    notes: list[str]
    embeddings: dict[str, Scheme]
    stacks: dict[str, int] = dataclasses.field(default_factory=dict)  # the contracted axis of each

    def scheme_for(self, weight: str, scheme: Scheme) -> Scheme:
        width = self.checkpoint.entries[weight].shape[self.stacks.get(weight, self.axis)]
        return ggml.fitted(scheme, width) if self.tool == GGUF else scheme


def select(
    source: Source,
    schemes: Sequence[Scheme],
    activations: Scheme | None,
    block_is_chosen: bool,
    embeddings: Scheme | None = None,
    gguf: bool = False,
    *,
    static: bool = False,
    may_rotate: bool = False,
    transposed: Collection[str] = (),
) -> Selection:
    """Decides what happens to each tensor of the source.

    Args:
      source: a checkpoint that is not quantized.
      schemes: all that the weights may take. They come back with blocks that suit the model.
      activations: the scheme of the layers' inputs.
      block_is_chosen: whether the caller named the blocks, which then may not shrink.
      embeddings: the scheme of the embedding and the output head, if they are to be rounded.
      gguf: whether the output is a GGUF file.
      static: whether the layers' inputs take calibrated scales.
      may_rotate: whether layers will rotate their inputs if the convention is our own.
      transposed: the model types that store `[in, out]`, beside those that `roles` knows.
    """
    checkpoint = Checkpoint(source)
    if checkpoint.config is not None or checkpoint.assemblies:
        raise ValueError(f"{source} is already quantized; start from the original weights")
    folder = None if Path(source).is_file() else fetch(source, *COMPANIONS)
    has_config = folder is not None and (folder / "config.json").is_file()
    config = read_json(folder / "config.json") if folder and has_config else {}
    axis = 0 if config.get("model_type") in (*roles.TRANSPOSED, *transposed) else 1
    reasons = _reasons(checkpoint.entries)
    widths = {n: e.shape[axis] for n, e in checkpoint.entries.items() if reasons[n] is None}
    if gguf:
        return _for_gguf(
            Selection(checkpoint, folder, tuple(schemes), GGUF, axis, [*widths], {}, [], {}),
            reasons,
            embeddings,
        )
    stacks = expert_axes(checkpoint.entries, config)
    reasons |= dict.fromkeys(stacks)
    at_the_ends = (roles.HEAD, roles.EMBEDDING) if embeddings else ()
    tables = [name for name, reason in reasons.items() if reason in at_the_ends]
    if embeddings and not tables:
        raise ValueError(f"{source} has no embedding or output head for --embeddings to quantize")

    causes = [
        *["compressed-tensors has no place for [in, out] weights"] * (axis == 0),
        *["compressed-tensors has no place for stacked experts"] * bool(stacks),
        *["Quantized embeddings take numfmt's own convention"] * bool(tables),
        *(_why_own(each, activations, static, may_rotate, widths) for each in schemes),
    ]
    if cause := next(filter(None, causes), None):
        tool, notes = own.NAME, [f"{cause}, so only numfmt reads this."]
    else:
        tool = compressed_tensors.NAME
        schemes, notes = _for_compressed_tensors(schemes, widths, block_is_chosen)
        for block in (each.block for each in schemes if isinstance(each.block, int)):
            odd = (name for name, width in widths.items() if width % block)
            reasons |= dict.fromkeys(odd, f"{block} does not divide its width")

    left_alone = {name: reason for name, reason in reasons.items() if reason and name not in tables}
    weights = [name for name, reason in reasons.items() if not reason]
    if not weights:
        listed = ", ".join(dict.fromkeys(left_alone.values())) or "it has no tensors"
        raise ValueError(f"{source} has no weight to quantize ({listed})")
    ends = dict.fromkeys(tables, embeddings) if embeddings else {}
    return Selection(
        checkpoint, folder, tuple(schemes), tool, axis, weights, left_alone, notes, ends, stacks
    )


def _reasons(entries: Mapping[str, Entry]) -> dict[str, str | None]:
    """Says why each tensor is left alone, or gives None for a weight to quantize."""
    reasons = {name: _why_not(entry) for name, entry in entries.items()}
    weights = [name for name, reason in reasons.items() if reason is None]
    if all(map(roles.is_in_tower, weights)):  # the tower is the whole model
        return reasons
    matrices = (name for name, entry in entries.items() if len(entry.shape) == 2)
    return reasons | dict.fromkeys(filter(roles.is_in_tower, matrices), roles.TOWER)


def _why_own(
    scheme: Scheme,
    activations: Scheme | None,
    static: bool,
    may_rotate: bool,
    widths: Mapping[str, int],
) -> str | None:
    """Says why this scheme needs our own convention, or gives None if compressed-tensors serves."""
    if compressed_tensors_writing.variant_for(scheme, activations) is None:
        return f"compressed-tensors has no place for this form of {scheme.name}"
    if activations is not None and not compressed_tensors_writing.has_activations(activations):
        return f"compressed-tensors has no place for {activations.name} activations"
    if may_rotate and scheme.element.bits < 4:
        return f"{scheme.name} gains much from rotations (--no-rotate writes compressed-tensors)"
    for each in filter(None, [None if _is_widely_served(scheme) else scheme, activations]):
        if isinstance(each.block, int) and any(w % each.block for w in widths.values()):
            return f"compressed-tensors has no place for a short last block of {each.name}"
    answer = loaders.vllm_layer(scheme, activations, static, is_expert=False)
    return answer.remark if answer.outcome == "misreads" else None


def _is_widely_served(scheme: Scheme) -> bool:
    """Says whether people pick it for other tools, so that its blocks give way to theirs."""
    if scheme.element == E4M3:
        return scheme.scale_format != E8M0
    return scheme.element in (IntFormat(4, signed=False), IntFormat(8), E2M1)


def _for_compressed_tensors(
    schemes: Sequence[Scheme], widths: Mapping[str, int], block_is_chosen: bool
) -> tuple[list[Scheme], list[str]]:
    """Gives the schemes as that convention's loaders need them, and a note of each change."""
    fitted, notes = [], []
    if any(map(roles.is_expert, widths)) and not all(each.symmetric for each in schemes):
        notes.append("The scheme is symmetric: transformers reads no zero points for experts.")
        schemes = [get_scheme(each, symmetric=True) for each in schemes]
    for scheme in schemes:
        if isinstance(scheme.block, int):
            block = _dividing_block(scheme, widths, block_is_chosen)
            if block != scheme.block:
                odd = next(w for w in widths.values() if w % scheme.block and w % block == 0)
                notes.append(
                    f"{scheme.name} has blocks of {block}: {scheme.block} does not divide {odd}."
                )
            scheme = get_scheme(scheme, block=block)
        fitted.append(scheme)
    return fitted, notes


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


def _dividing_block(scheme: Scheme, widths: Mapping[str, int], is_chosen: bool) -> int:
    """compressed-tensors has no short last block."""
    assert isinstance(scheme.block, int)
    if is_chosen:
        if odd := [name for name, width in widths.items() if width % scheme.block]:
            raise ValueError(
                f"compressed-tensors needs the block to divide each width, and {scheme.block} "
                f"does not divide the {widths[odd[0]]} of {odd[0]}; leave out --block"
            )
        return scheme.block
    if not isinstance(scheme.element, IntFormat):
        return scheme.block
    regular = [width for width in widths.values() if width % STANDARD_BLOCKS[-1] == 0]
    blocks = [scheme.block, *(block for block in STANDARD_BLOCKS if block < scheme.block)]
    return next(block for block in blocks if all(width % block == 0 for width in regular))
