"""Runs llama.cpp's converter: `python convert.py LLAMA_CPP_SOURCE FOLDER...`.

It has a process of its own, since the converter needs the `gguf` package from its own tree. Each
folder gets a `theirs.gguf` with no vocabulary: the converter knows a tokenizer by a hash, which no
tiny one has.
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    import conversion
    import gguf

    for folder in map(Path, sys.argv[2:]):
        given = json.loads((folder / "config.json").read_bytes())
        converter = conversion.get_model_class(given["architectures"][0])
        # It reads the config through transformers, whose version 5 drops keys that it needs.
        settings = given | converter.load_hparams(folder, False)
        kind, output = gguf.LlamaFileType.MOSTLY_F16, folder / "theirs.gguf"
        model = converter(folder, kind, output, hparams=settings)
        model.set_vocab = model._set_vocab_none
        model.write()
