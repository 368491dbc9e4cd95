"""A model's GGUF file, written tensor by tensor."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numfmt.checkpoints.containers.folder import read_json
from numfmt.checkpoints.conventions import ggml
from numfmt.checkpoints.exporting import Written
from numfmt.llm import loading
from numfmt.llm.config import Config
from numfmt.llm.files.naming import Naming
from numfmt.llm.files.reading import stacked
from numfmt.llm.gguf import metadata, tensors, tokenizers
from numfmt.llm.text import chat
from numfmt.quant import QArray
from numfmt.quant.scheme import without_rule


def header_for(folder: Path, config: Config) -> tuple[dict[str, Any], list[str]]:
    """The file's keys, and notes. It refuses what the file cannot hold, before any work."""
    fields, _ = metadata.described(config)
    first = loading.load_tokenizer(folder).encode("").ids
    keys, note = tokenizers.described(
        read_json(folder / "tokenizer.json"), config.vocab_size, first
    )
    stops = chat.stop_tokens(folder)
    ends = {"bos": [*first, config.start_token], "eos": stops, "eot": stops[1:]}
    fields |= keys | {f"tokenizer.ggml.{end}_token_id": ids[0] for end, ids in ends.items() if ids}
    if template := chat.template_of(folder)[0]:
        fields["tokenizer.chat_template"] = template
    return fields, [note] if note else []


def write(path: Path, folder: Path, naming: Naming, stored: Iterable[tuple[str, Any]]) -> Written:
    """`stored` has the tensors under their names in the checkpoint in `folder`."""
    import gguf

    fields, written, config = header_for(folder, naming.config)[0], Written(), naming.config
    # Its draft holds the tensors until the header, which lists them, is known.
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"), use_temp_file=True)
    for key, value in fields.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for name, factors in metadata.described(config)[1].items():
        writer.add_tensor(name, factors)
    sizes: collections.Counter[str] = collections.Counter()
    for block, name, tensor in _by_own_name(naming, stored):
        tensor = tensors.converted(config, name, tensor, to_file=True)
        written.values += tensor.size
        if not isinstance(tensor, QArray):
            writer.add_tensor(tensors.stored_name(block, name), np.asarray(tensor, np.float32))
            continue
        type_name = ggml.type_for(tensor.scheme)
        raw = {"raw_dtype": gguf.GGMLQuantizationType[type_name]}
        writer.add_tensor(tensors.stored_name(block, name), ggml.payload(tensor), **raw)  # type: ignore[arg-type]
        for each in naming.stored(block, name):
            written.schemes[each.removesuffix(".weight")] = without_rule(tensor.scheme)
        if block is not None:
            sizes[type_name] += tensor.size
            written.quantized_values += tensor.size
            written.quantized_bytes += tensor.nbytes
    usual, types = sizes.most_common(1)[0][0], gguf.LlamaFileType.__members__
    writer.add_file_type(
        next(types[n] for n in (f"MOSTLY_{usual}", f"MOSTLY_{usual}_S", "GUESSED") if n in types)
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


def _by_own_name(
    naming: Naming, stored: Iterable[tuple[str, Any]]
) -> Iterator[tuple[Any, str, Any]]:
    """The block, the name and the tensor, with experts stacked and weights as `[out, in]`."""
    homes = {
        each: (block, name, group)
        for block in [None, *range(naming.config.num_hidden_layers)]
        for name in tensors.own_names(block is not None)
        for group in [naming.stored(block, name)]
        for each in group
    }
    waiting = {}
    for each, tensor in stored:
        if not naming.is_used(each):
            continue
        if each not in homes:
            raise ValueError(f"GGUF has no place for the tensor {each}")
        (block, name, group), waiting[each] = homes[each], tensor
        if all(member in waiting for member in group):
            parts = [waiting.pop(member) for member in group]
            tensor = stacked(parts) if ".experts." in name else parts[0]
            flipped = naming.architecture.transposed and block is not None and tensor.ndim == 2
            yield block, name, tensor.T if flipped else tensor
