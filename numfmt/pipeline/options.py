"""The options that jobs on a model share."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.reading import Checkpoint
from numfmt.defaults import MOST_BLOCK, MOST_TOKENS, MOST_WINDOWS, check_range
from numfmt.llm import Config, Decoder, loading
from numfmt.llm.memory import device_memory, return_freed_memory
from numfmt.llm.models import ARCHITECTURES
from numfmt.llm.models.settings import PastLimit
from numfmt.llm.text.corpus import Corpus
from numfmt.lossless.naming import Storage, get_storage
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import SchemeLike

_MOST_OF_MEMORY, _LARGE = 0.5, 10**9
Schemes = SchemeLike | Sequence[SchemeLike]


def listed(schemes: Schemes) -> list[SchemeLike]:
    return [schemes] if isinstance(schemes, str | Scheme) else [*schemes]


def storages(schemes: Schemes, block: int | None = None) -> list[Storage]:
    """Without repeats. `block` replaces each block that is a length."""
    check_range("--block", block, 1, MOST_BLOCK)
    found = [*dict.fromkeys(map(get_storage, listed(schemes)))]
    if not found:
        raise ValueError("give at least one scheme")
    blocked = [each for each in found if isinstance(getattr(each, "block", None), int)]
    if block is not None and not blocked:
        names = ", ".join(each.name for each in found)
        raise ValueError(f"--block does not apply to {names}, only to schemes like int4")
    return [
        dataclasses.replace(each, block=block)
        if block and isinstance(each, Scheme) and each in blocked
        else each
        for each in found
    ]


def optional_scheme(scheme: SchemeLike | None) -> Scheme | None:
    return None if scheme is None else get_scheme(scheme)


def corpus_of(text: Source | None, field: str | None, model: Source | None) -> Corpus | None:
    if text is None and field is not None:
        raise ValueError("--field needs --text")
    return None if text is None else Corpus(Path(text), field, model)


def check_windows(windows: int, length: int | None) -> None:
    check_range("--windows", windows, 1, MOST_WINDOWS)
    check_range("--length", length, 2, MOST_TOKENS)


def stored_bytes(source: Source) -> int:
    return sum(entry.size for entry in Checkpoint(source).entries.values())


def fits(size: float) -> bool:
    """Beside JAX itself, and the work."""
    return size <= _MOST_OF_MEMORY * device_memory()


def loaded(source: Source, *, samples: bool, **options: Any) -> Decoder:
    """Streamed if it is large, since a job that reads each block once or twice loses nothing by
    that. One that `samples` reads them all for each token, so it streams only if it must."""
    size = stored_bytes(source)
    too_large = not fits(2 * size)
    streamed = too_large or (size > _LARGE and not samples)
    if too_large:
        return_freed_memory()
    if streamed and samples:
        warnings.warn(
            f"{source} does not fit in memory, so sampling is slow; --text avoids it", stacklevel=2
        )
    return loading.load_model(source, streamed=streamed, **options)


def transposed_types() -> list[str]:
    """Names the registered architectures that store `[in, out]`, even where they cannot be run."""
    return [kind for kind, architecture in ARCHITECTURES.items() if architecture.transposed]


def runnable(source: Source) -> tuple[Config | None, str | None]:
    """The model's config, or why it cannot be run here."""
    try:
        return loading.load_config(source), None
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and not Path(source).exists():
            raise
        if isinstance(error.__cause__, PastLimit):
            raise
        return None, str(error)
