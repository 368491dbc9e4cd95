"""Windows of tokens to score: from a text file, or sampled from the model."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numfmt.llm.generation import generate
from numfmt.llm.model import Decoder
from numfmt.llm.text.corpus import Corpus, at_least

SEED, CALIBRATION_SEED = 0, 1
_SAMPLED_TOGETHER, _CONTINUED_TOGETHER = 8, 16
_UNSETTLED_TOKENS = 256  # at the end of a prefix, which the text after it could change


def text_windows(
    path: Path | Corpus, tokenizer: Any, windows: int, length: int, spare: int = 0
) -> np.ndarray:
    """The first `[windows, length]` tokens of a file, and up to `spare` more windows.

    They are the tokens of the whole text, with no special ones, but only as much of it is read as
    they need.
    """
    wanted, text = (windows + spare) * length, ""
    corpus = path if isinstance(path, Corpus) else Corpus(Path(path))
    pieces = corpus.pieces()
    while True:
        more = at_least(pieces, max(len(text), 5 * (wanted + _UNSETTLED_TOKENS)))
        text += more
        tokens = tokenizer.encode(text, add_special_tokens=False).ids
        if not more or len(tokens) >= wanted + _UNSETTLED_TOKENS:
            break
    if len(tokens) < windows * length:
        raise ValueError(
            f"{path} is too short: it has {len(tokens)} tokens, and {windows} windows of {length} "
            f"need {windows * length}; lower --windows or --length"
        )
    return np.array(tokens[: min(wanted, len(tokens) // length * length)], np.int32).reshape(
        -1, length
    )


def sampled_windows(
    model: Decoder, windows: int, length: int, on_tokens: Callable[[int], None], seed: int = SEED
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
            key=jax.random.fold_in(jax.random.key(seed), first),
            on_token=lambda _, used=used: on_tokens(used),  # type: ignore[misc]
        )
        yield from np.hstack([start, samples])[:used]


def continued_windows(
    model: Decoder, given: np.ndarray, windows: int, on_tokens: Callable[[int], None], seed: int
) -> np.ndarray:
    """Seeded samples that each start with a passage of `given`, and so take after its style."""
    length, rng = given.shape[1], np.random.default_rng(seed)
    batch, prompt = min(windows, _CONTINUED_TOGETHER), max(length // 8, 1)
    passages = np.lib.stride_tricks.sliding_window_view(given.ravel(), prompt)
    samples = []
    for first in range(0, windows, batch):
        start = passages[rng.integers(len(passages), size=batch)].astype(np.int32)
        key = jax.random.fold_in(jax.random.key(seed), first)
        rest = generate(model, start, length - prompt, temperature=1.0, key=key)
        samples.append(np.hstack([start, rest])[: windows - first])
        on_tokens(samples[-1].size)
    return np.concatenate(samples)
