"""Rewrite golden.json with torch and transformers: `python -m research.scripts.write_golden`."""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.llm import tiny
from tests.llm.tiny import TOKENS, VARIANTS, save_model

lines = [f'"source": "transformers {transformers.__version__}: the first logits of the last token"']
for name, options in VARIANTS.items():
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            save_model(Path(folder), **options)
        )
        logits = model(torch.tensor(TOKENS)).logits[0, -1, :8].tolist()
    lines.append(f'"{name}": {json.dumps([round(x, 6) for x in logits])}')
Path(tiny.__file__).with_name("golden.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
