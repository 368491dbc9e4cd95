"""The windows that a job scores, and how it reports them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numfmt.llm import Config, Decoder
from numfmt.llm.stored import StoredModel
from numfmt.llm.text.corpus import Corpus
from numfmt.llm.text.windows import SEED, sampled_windows, text_windows
from numfmt.reporting import Parts, Stage

HELD_OUT_WINDOWS = 4


class HeldOut:
    """The windows that a quantized model is scored on.

    They are `tokens`, which are what is left of the text. If nothing is, the model writes them.
    """

    def __init__(self, tokens: np.ndarray | None, length: int, stage: Stage) -> None:
        self.are_sampled = tokens is None or not len(tokens)
        self._windows = None if self.are_sampled else tokens
        self._length = length
        self._stage = stage

    def windows(self, original: Decoder) -> np.ndarray:
        if self._windows is None:
            samples = sampled(original, HELD_OUT_WINDOWS, self._length, self._stage)
            self._windows = np.stack([*samples])
        return self._windows


def check_length(model: StoredModel | str, config: Config, length: int) -> None:
    if length > config.max_length:
        raise ValueError(f"--length {length} is over the {config.max_length} positions of {model}")


def text_tokens(
    model: StoredModel, text: Corpus | None, windows: int, length: int, spare: int = 0
) -> np.ndarray | None:
    """Read the text's windows, if there is a text. Jobs do so before the weights are fetched."""
    if text is None:
        return None
    return text_windows(text, model.tokenizer, windows, length, spare)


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
