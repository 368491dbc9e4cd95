"""Windows of tokens to score: from a text file, or sampled from the model."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numfmt.llm.generation import generate
from numfmt.llm.model import Llama

SEED = 0
_SAMPLED_TOGETHER = 8
_UNSETTLED_TOKENS = 256  # at the end of a prefix, which the text after it could change


def text_windows(path: Path, tokenizer: Any, windows: int, length: int) -> np.ndarray:
    """The first `[windows, length]` tokens of a UTF-8 file, without special tokens.

    They are the tokens of the whole text, but only as much of it is read as they need.
    """
    needed, text = windows * length, ""
    with path.open(encoding="utf-8-sig") as file:
        while True:
            try:
                more = file.read(max(len(text), 5 * (needed + _UNSETTLED_TOKENS)))
            except UnicodeDecodeError as error:
                raise ValueError(f"{path} is not UTF-8 text ({error.reason})") from error
            text += more
            tokens = tokenizer.encode(text, add_special_tokens=False).ids
            if not more or len(tokens) >= needed + _UNSETTLED_TOKENS:
                break
    if len(tokens) < needed:
        raise ValueError(
            f"{path} is too short: it has {len(tokens)} tokens, and {windows} windows of {length} "
            f"need {needed}; lower --windows or --length"
        )
    return np.array(tokens[:needed], np.int32).reshape(windows, length)


def sampled_windows(
    model: Llama, windows: int, length: int, on_tokens: Callable[[int], None]
) -> Iterator[np.ndarray]:
    """Seeded samples at temperature 1, each from the start token. `on_tokens` gets counts."""
    batch = min(windows, _SAMPLED_TOGETHER)
    start = np.full((batch, 1), model.config.start_token, np.int32)
    for first in range(0, windows, batch):
        used = min(batch, windows - first)
        samples = generate(
            model,
            start,
            length - 1,
            temperature=1.0,
            key=jax.random.fold_in(jax.random.key(SEED), first),
            on_token=lambda _, used=used: on_tokens(used),  # type: ignore[misc]
        )
        yield from np.hstack([start, samples])[:used]
