"""The windows that a command scores, and how it reports them."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numfmt as nf
from numfmt.cli.output import say

if TYPE_CHECKING:
    import numpy as np

    from numfmt.llm import Llama
    from numfmt.llm.corpus import Corpus


def check_length(source: str, length: int) -> None:
    limit = nf.llm.loading.load_config(source).max_length
    if length > limit:
        raise ValueError(f"--length {length} is over the {limit} positions of {source}")


def text_tokens(
    source: str, text: "Corpus | None", windows: int, length: int, spare: int = 0
) -> "np.ndarray | None":
    """Check the options and read any text, before the weights are fetched."""
    from numfmt.llm.text import text_windows

    check_length(source, length)
    if text is None:
        return None
    return text_windows(text, nf.llm.load_tokenizer(source), windows, length, spare)


def sampled(model: "Llama", windows: int, length: int, stage: Any) -> Iterable["np.ndarray"]:
    from numfmt.llm.text import sampled_windows

    return sampled_windows(model, windows, length, stage("Sampling", windows * (length - 1)))


def setting_of(model: str, text: Path | None, windows: int, length: int, dtype: str) -> dict:
    from numfmt.llm.text import SEED

    source = f"samples from {model} itself (seed {SEED})" if text is None else str(text)
    return {"model": model, "text": source, "windows": windows, "length": length, "dtype": dtype}


def print_setting(setting: dict[str, Any]) -> None:
    say("Model: {model}, computed in {dtype}".format(**setting))
    say("Text: {text}; {windows} windows of {length} tokens".format(**setting))


def kl_text(row: dict[str, Any]) -> str:
    error = row["kl_standard_error"]
    return f"{row['kl']:.4f}" + ("" if math.isnan(error) else f" ± {error:.4f}")
