"""Windows of tokens to score: from a text file, or sampled from the model."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numfmt.llm.generation import generate
from numfmt.llm.model import Llama

SEED, CALIBRATION_SEED = 0, 1
_JSON_LINES = ".jsonl", ".ndjson"
_PIECE = 2**12  # characters
_SAMPLED_TOGETHER = 8
_UNSETTLED_TOKENS = 256  # at the end of a prefix, which the text after it could change


def text_windows(
    path: Path, tokenizer: Any, windows: int, length: int, spare: int = 0
) -> np.ndarray:
    """The first `[windows, length]` tokens of a file, and up to `spare` more windows.

    They are the tokens of the whole text, with no special ones, but only as much of it is read as
    they need.
    """
    wanted, text = (windows + spare) * length, ""
    with path.open(encoding="utf-8-sig") as file:
        is_json = path.suffix.lower() in _JSON_LINES
        pieces = _documents(path, file) if is_json else iter(lambda: file.read(_PIECE), "")
        while True:
            try:
                more = _at_least(pieces, max(len(text), 5 * (wanted + _UNSETTLED_TOKENS)))
            except UnicodeDecodeError as error:
                raise ValueError(f"{path} is not UTF-8 text ({error.reason})") from error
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


def _at_least(pieces: Iterator[str], characters: int) -> str:
    taken = []
    while characters > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        characters -= len(piece)
    return "".join(taken)


def _documents(path: Path, lines: Iterable[str]) -> Iterator[str]:
    """Each line's `text`, with an empty line between one and the next."""
    separator = ""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                text = json.loads(line)["text"].replace("\r\n", "\n")
                text.encode()  # half a surrogate pair is valid JSON, but no text
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(
                    f'line {number} of {path} is not a JSON object with a "text" string'
                ) from error
            yield separator + text
            separator = "\n\n"


def sampled_windows(
    model: Llama, windows: int, length: int, on_tokens: Callable[[int], None], seed: int = SEED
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
