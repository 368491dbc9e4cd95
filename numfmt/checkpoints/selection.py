"""Which of a model's tensors to quantize, in what blocks, and in whose convention."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numfmt.checkpoints.containers.folder import Source, fetch, read_json
from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.conventions import compressed_tensors, ggml, own, roles
from numfmt.checkpoints.exporting import COMPANIONS
from numfmt.checkpoints.reading import Checkpoint
from numfmt.formats import IntFormat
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
    transposed: bool = False,
) -> Selection:
    """`schemes` are all that may be used; they come back with blocks that suit the model.

    `transposed` is for an architecture that says so itself.
    """
    checkpoint = Checkpoint(source)
    if checkpoint.config is not None or checkpoint.assemblies:
        raise ValueError(f"{source} is already quantized; start from the original weights")
    folder = None if Path(source).is_file() else fetch(source, *COMPANIONS)
    has_config = folder is not None and (folder / "config.json").is_file()
    config = read_json(folder / "config.json") if folder and has_config else {}
    axis = 0 if transposed or config.get("model_type") in roles.TRANSPOSED else 1
    reasons = {name: _why_not(entry) for name, entry in checkpoint.entries.items()}
    widths = {n: e.shape[axis] for n, e in checkpoint.entries.items() if reasons[n] is None}
    if gguf:
        return _for_gguf(
            Selection(checkpoint, folder, tuple(schemes), GGUF, axis, [*widths], {}, [], {}),
            reasons,
            embeddings,
        )
    stacks = expert_axes(checkpoint.entries, config)
    reasons |= dict.fromkeys(stacks)
    tool, notes = compressed_tensors.NAME, []
    lacks = ["[in, out] weights"] * (axis == 0) + ["stacked experts"] * bool(stacks)
    stored_as = {each: compressed_tensors.variant_for(each, activations) for each in schemes}
    lacks += [f"this form of {each.name}" for each, variant in stored_as.items() if not variant]
    if activations is not None and not compressed_tensors.has_activations(activations):
        lacks.append(f"{activations.name} activations")
    if lacks:
        tool = own.NAME
        notes.append(f"compressed-tensors has no place for {lacks[0]}, so only numfmt reads this.")
    at_the_ends = (roles.HEAD, roles.EMBEDDING) if embeddings else ()
    tables = [name for name, reason in reasons.items() if reason in at_the_ends]
    if embeddings and not tables:
        raise ValueError(f"{source} has no embedding or output head for --embeddings to quantize")
    if tables and not lacks:
        tool = own.NAME
        notes.append(
            "Quantized embeddings take numfmt's own convention, so only numfmt reads this."
        )
    schemes = list(schemes)
    if tool != own.NAME and any(".experts." in name for name in widths):
        schemes = _for_experts(schemes, notes)
    for index, scheme in enumerate(schemes):
        if tool == own.NAME or not isinstance(scheme.block, int):
            continue
        block = _dividing_block(scheme, widths, block_is_chosen)
        if block != scheme.block:
            odd = next(w for w in widths.values() if w % scheme.block and w % block == 0)
            notes.append(
                f"{scheme.name} has blocks of {block}: {scheme.block} does not divide {odd}."
            )
        schemes[index] = get_scheme(scheme, block=block)
        reasons |= {n: f"{block} does not divide its width" for n, w in widths.items() if w % block}
    for scheme in schemes if tool != own.NAME else ():
        if unserved := compressed_tensors.why_not_vllm(scheme, activations):
            notes.append(f"transformers loads this, but vLLM has no kernel for {unserved}.")
    left_alone = {name: reason for name, reason in reasons.items() if reason and name not in tables}
    weights = [name for name, reason in reasons.items() if not reason]
    if not weights:
        causes = ", ".join(dict.fromkeys(left_alone.values())) or "it has no tensors"
        raise ValueError(f"{source} has no weight to quantize ({causes})")
    ends = dict.fromkeys(tables, embeddings) if embeddings else {}
    return Selection(
        checkpoint, folder, tuple(schemes), tool, axis, weights, left_alone, notes, ends, stacks
    )


def _for_experts(schemes: list[Scheme], notes: list[str]) -> list[Scheme]:
    """transformers stacks experts as it loads them, and reads only their codes and scales."""
    if not all(each.symmetric for each in schemes):
        notes.append("The scheme is symmetric: transformers reads no zero points for experts.")
    if len(schemes) > 1 or schemes[0].two_level:
        notes.append("transformers 5.27 misreads experts with a tensor scale or mixed schemes.")
    return [get_scheme(each, symmetric=True) for each in schemes]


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
    fitting = (block for block in STANDARD_BLOCKS if all(w % block == 0 for w in regular))
    return next(fitting)
