"""The variants of Llama's config that change the logits, but no written file."""

from pathlib import Path

import numfmt as nf
from research.scripts.interop.peer import Checks, relative_error, their_logits, their_model
from tests.llm.tiny import TOKENS, VARIANTS, save_model


def check(scratch: Path) -> Checks:
    for name, settings in VARIANTS.items():
        source = save_model(scratch / name, **settings)
        model, strays = their_model(source)
        error = relative_error(nf.llm.load_model(source)(TOKENS), their_logits(model))
        yield f"{name}, dense: logits differ by {error:.1e}", error < 1e-4 and not strays
