"""A model's GGUF file, written tensor by tensor from a folder or from another GGUF file."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numfmt.checkpoints.containers import gguf_file
from numfmt.checkpoints.conventions import ggml
from numfmt.checkpoints.exporting import Written
from numfmt.llm.files.naming import EMBEDDING, HEAD, Naming
from numfmt.llm.files.reading import Reader, stacked
from numfmt.llm.gguf import loaders, metadata, tensors
from numfmt.llm.stored import StoredModel
from numfmt.llm.to_gguf import vocabulary
from numfmt.quant import QArray
from numfmt.quant.scheme import without_rule

# These keys describe how the source file is stored, and not its model.
_NOT_COPIED = "general.file_type", "general.quantization_version", "general.alignment", "split."


class _Tensor(NamedTuple):
    """A tensor as the file holds it. `sources` are its names in the checkpoint that it is from."""

    name: str
    values: Any
    sources: list[str]


def checked(model: StoredModel) -> list[str]:
    """Refuse, before any work, what the file cannot hold. Returns notes for the report."""
    if model.gguf_path:  # its keys and its tensors' names are copied
        return []
    checkpoint = model.checkpoint
    naming = model.naming
    described = metadata.described(model.config)
    homes = _homes(naming)
    used = [name for name in checkpoint.entries if naming.is_used(name)]
    if homeless := [name for name in used if name not in homes]:
        raise ValueError(f"GGUF has no place for the tensor {homeless[0]}")
    own_names = dict.fromkeys(homes[name][1] for name in used)
    biased = [name.removesuffix(".bias") for name in own_names if name.endswith(".bias")]
    # The reader knows whether a stored head overrides `tie_word_embeddings`.
    config = Reader(checkpoint, model.config).config
    loaders.check_loadable(described.fields["general.architecture"], config, biased)
    return described.notes + vocabulary.described(model)[1]


def write(path: Path, model: StoredModel, stored: Iterable[tuple[str, Any]]) -> Written:
    """Write `model` with the tensors of `stored`, which have the names of its checkpoint."""
    if model.gguf_path:
        header = gguf_file.header(model.gguf_path)
        fields = {k: v for k, v in header.fields.items() if not k.startswith(_NOT_COPIED)}
        return _write(path, fields, header.types, (_Tensor(n, t, [n]) for n, t in stored))
    fields, factors, _ = metadata.described(model.config)
    fields |= vocabulary.described(model)[0]
    types = {key: _types_of(value) for key, value in fields.items()}

    def every_tensor() -> Iterator[_Tensor]:
        yield from (_Tensor(name, values, []) for name, values in factors.items())
        yield from _converted(model.naming, stored)

    return _write(path, fields, types, every_tensor())


def _types_of(value: Any) -> tuple[int, ...]:
    import gguf

    return (
        gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value),
    )


def _write(
    path: Path, fields: dict[str, Any], types: dict[str, tuple[int, ...]], every: Iterable[_Tensor]
) -> Written:
    import gguf

    # Its draft holds the tensors until the header, which lists them, is known.
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"), use_temp_file=True)
    for key, value in fields.items():
        if value != []:  # the writer takes no empty array
            writer.add_key_value(key, _as_bytes(value), *map(gguf.GGUFValueType, types[key]))
    written, sizes = Written(), collections.Counter[str]()
    for name, tensor, sources in every:
        written.values += tensor.size if sources else 0
        if not isinstance(tensor, QArray):
            writer.add_tensor(name, np.asarray(tensor, np.float32))
            continue
        type_name = ggml.type_for(tensor.scheme)
        raw: Any = {"raw_dtype": gguf.GGMLQuantizationType[type_name]}
        writer.add_tensor(name, ggml.payload(tensor), **raw)
        for each in sources:
            written.schemes[each.removesuffix(".weight")] = without_rule(tensor.scheme)
        if name.startswith("blk."):
            sizes[type_name] += tensor.size
            written.quantized_values += tensor.size
            written.quantized_bytes += tensor.nbytes
    usual, known = sizes.most_common(1)[0][0], gguf.LlamaFileType.__members__
    writer.add_file_type(
        next(known[n] for n in (f"MOSTLY_{usual}", f"MOSTLY_{usual}_S", "GUESSED") if n in known)
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    written.total_bytes = path.stat().st_size
    return written


def _as_bytes(value: Any) -> Any:
    """Encode strings here, since a token that was read from a file need not be valid UTF-8."""
    if isinstance(value, list):
        return [_as_bytes(each) for each in value]
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _homes(naming: Naming) -> dict[str, tuple[int | None, str, list[str]]]:
    """For each name in a checkpoint: its block, its own name, and the names stacked with it."""
    return {
        each: (block, name, group)
        for block in [None, *range(naming.config.num_hidden_layers)]
        for name in tensors.own_names(block is not None)
        for group in [naming.stored(block, name)]
        for each in group
    }


def _converted(naming: Naming, stored: Iterable[tuple[str, Any]]) -> Iterator[_Tensor]:
    """Stack the experts, turn each weight to `[out, in]`, and order its rows as llama.cpp does."""
    homes, waiting, tables = _homes(naming), {}, {}
    for each, tensor in stored:
        if not naming.is_used(each):
            continue
        (block, name, group), waiting[each] = homes[each], tensor
        if not all(member in waiting for member in group):
            continue
        parts = [waiting.pop(member) for member in group]
        tensor = stacked(parts) if ".experts." in name else parts[0]
        if naming.architecture.transposed and block is not None and tensor.ndim == 2:
            tensor = tensor.T
        tensor = tensors.converted(naming.config, name, tensor, to_file=True)
        converted = _Tensor(tensors.stored_name(block, name), tensor, group)
        if name in (EMBEDDING, HEAD) and naming.config.tie_word_embeddings:
            tables[name] = converted
        else:
            yield converted
    # A tied table may be stored under either name, or under both.
    reads_head = loaders.loader_of(naming.architecture.gguf).reads_head
    if HEAD in tables and not (EMBEDDING in tables and reads_head):
        yield tables[HEAD]._replace(name=tensors.stored_name(None, EMBEDDING))
    else:
        yield from tables.values()
