"""Real models from the hub, and their folders, by their perplexity here and in transformers."""

from pathlib import Path

import numpy as np
import torch

import numfmt as nf
from numfmt.llm.evaluation import evaluate
from numfmt.llm.text.windows import sampled_windows, text_windows
from research.scripts.interop.peer import Checks, exported, their_model

_SCHEMES: dict[str, list[str | None]] = {
    "HuggingFaceTB/SmolLM2-135M": [
        "fp8",
        "fp8-tensor",
        "fp8-block",
        "int8",
        "int4",
        "nvfp4",
        "mxfp4",
    ],
    "openai-community/gpt2": [None],
    "EleutherAI/pythia-160m": [None, "int4"],
}
_TOLERANCE, _DENSE_TOLERANCE = 0.005, 0.0005


def check(scratch: Path, text: Path | None, count: int) -> Checks:
    for name, schemes in _SCHEMES.items():
        if text:
            windows = text_windows(text, nf.llm.load_tokenizer(name), count, 512)
        else:
            samples = sampled_windows(nf.llm.load_model(name), count, 512, lambda _: None)
            windows = np.stack([*samples])
        for scheme in schemes:
            folder: Path | str = name
            if scheme:
                exported(name, f"--scheme {scheme} --method rtn", folder := scratch / "out")
            ours = evaluate(nf.llm.load_model(folder), [], windows)[0].perplexity
            model, strays = their_model(folder)
            batches = torch.tensor(windows, dtype=torch.long).split(1)
            theirs = np.exp(np.mean([float(model(ids, labels=ids).loss) for ids in batches]))
            agrees = abs(theirs / ours - 1) < (_TOLERANCE if scheme else _DENSE_TOLERANCE)
            line = f"{name}, {scheme or 'dense'}: perplexity {ours:.3f}, theirs {theirs:.3f}"
            yield line, agrees and not strays
