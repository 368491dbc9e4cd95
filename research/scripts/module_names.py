"""Writes the role of each matrix in transformers' language models, for the test of our table.

Usage, in the environment of `make interop`: python -m research.scripts.module_names FILE
"""

import collections
import json
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

_TASKS = "CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ"
_KEPT_PARTS = 4  # of a module's path


def models() -> Iterator[tuple[str, Any]]:
    """With no weights. Those whose default config does not build are left out."""
    for task in _TASKS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            try:
                model = getattr(transformers, name)
                with torch.device("meta"):
                    yield kind, model(model.config_class())
            except Exception as error:
                print(f"{kind}: {type(error).__name__}", file=sys.stderr)


def roles(model: Any) -> Iterator[tuple[str, str]]:
    """By each module's class and sizes, never by its name."""
    text = model.config.get_text_config().to_dict()
    experts = {n for key, n in text.items() if re.fullmatch(r"(n|(moe_)?num)_\w*experts", key)}
    modules = dict(model.named_modules())
    for path, module in modules.items():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None or weight.ndim != 2:
            continue
        classes = [type(each).__name__ for each in (module, modules[path.rpartition(".")[0]])]
        routes = re.search("Router|Gat(e|ing)$", classes[0]) or (
            re.search("(Router|Gate|Gating|Mo[eE](Block)?)$", classes[1]) and len(weight) in experts
        )
        predicts = len(weight) == text.get("vocab_size") and len(weight) > 10_000
        if isinstance(module, torch.nn.Embedding) or classes[0].endswith("Embedding"):
            yield path, "embedding"
        elif module is model.get_output_embeddings() or predicts:
            yield path, "head"
        elif routes:
            yield path, "router"
        elif isinstance(module, torch.nn.Linear):
            if re.search(r"\.\d+\.", path):  # those outside the blocks may be spared or not
                yield path, "linear"
        elif classes[0] == "Conv1D":
            yield path, "transposed"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    kinds = set()
    for kind, model in models():
        kinds.add(kind)
        for path, role in roles(model):
            parts = re.sub(r"\.\d+\b", ".0", path).split(".")[-_KEPT_PARTS:]
            found[role].setdefault(".".join(parts), kind)
    content = {"transformers": transformers.__version__, "architectures": len(kinds), **found}
    Path(sys.argv[1]).write_text(json.dumps(content, indent=0, sort_keys=True) + "\n", "utf-8")
