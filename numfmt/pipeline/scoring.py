"""The windows that a job scores, and how it reports them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numfmt.checkpoints.containers.folder import Source
from numfmt.llm import Config, Decoder, load_tokenizer
from numfmt.llm.text.corpus import Corpus
from numfmt.llm.text.windows import SEED, sampled_windows, text_windows
from numfmt.reporting import Parts, Stage


def check_length(source: Any, config: Config, length: int) -> None:
    if length > config.max_length:
        raise ValueError(f"--length {length} is over the {config.max_length} positions of {source}")


def text_tokens(
    source: Source, text: Corpus | None, windows: int, length: int, spare: int = 0
) -> np.ndarray | None:
    """Read any text. Jobs do so before the weights are fetched."""
    if text is None:
        return None
    return text_windows(text, load_tokenizer(source), windows, length, spare)


def sampled(model: Decoder, windows: int, length: int, stage: Stage) -> Iterable[np.ndarray]:
    return sampled_windows(model, windows, length, stage("Sampling", windows * (length - 1)))


def setting_of(model: Any, text: Any, windows: int, length: int, dtype: Any) -> dict[str, Any]:
    source = f"samples from {model} itself (seed {SEED})" if text is None else str(text)
    counts = {"windows": windows, "length": length}
    return {"model": str(model), "text": source, **counts, "dtype": np.dtype(dtype).name}


def setting_text(setting: Mapping[str, Any]) -> Parts:
    yield "Model: {model}, computed in {dtype}".format(**setting)
    yield "Text: {text}; {windows} windows of {length} tokens".format(**setting)


def kl_text(row: Mapping[str, Any]) -> str:
    error = row["kl_standard_error"]
    return f"{row['kl']:.4f}" + ("" if math.isnan(error) else f" ± {error:.4f}")
