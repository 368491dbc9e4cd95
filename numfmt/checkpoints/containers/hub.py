"""Models on the Hugging Face hub, by name or by a pasted link."""

import contextlib
import functools
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

_LINK = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)([^/?#]+(?:/[^/?#]+)?)"
    r"(?:/(tree|blob|resolve|commit)/([^/?#]+)(?:/([^?#]*))?)?/?(?:[?#].*)?"
)
_PATIENCE = 5  # seconds; the library's own timeouts and retries add up to half a minute


class Link(NamedTuple):
    repository: str
    revision: str | None = None
    file: str = ""


def parse_link(source: str) -> Link | None:
    if Path(source).exists() or not (found := _LINK.fullmatch(source.strip())):
        return None
    repository, kind, revision, file = found.groups()
    if kind == "tree" and file:
        raise ValueError(
            f"{source} is a folder within a repository; download it, and give its path"
        )
    return Link(repository, revision and unquote(revision), unquote(file or ""))


def download(source: str, patterns: Sequence[str]) -> Path:
    """The snapshot's folder. With the hub out of reach, the cache alone supplies it."""
    import huggingface_hub.constants
    import huggingface_hub.errors
    import huggingface_hub.utils

    link = parse_link(source) or Link(source.removesuffix("/"))
    try:
        huggingface_hub.utils.validate_repo_id(link.repository)
        online = _answers(huggingface_hub.constants.ENDPOINT, int(time.monotonic() / 60))
        options: Any = {"revision": link.revision, "local_files_only": not online}
        if len(patterns) == 1:  # a snapshot draws a progress bar even for a cached file
            file = huggingface_hub.hf_hub_download(link.repository, patterns[0], **options)
            return Path(file).parents[patterns[0].count("/")]
        options["allow_patterns"] = [*patterns]
        return Path(huggingface_hub.snapshot_download(link.repository, **options))
    except Exception as error:  # bad names, refusals and network faults share no base class
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError):
            cause = "it is not cached, and the hub is out of reach"
        raise FileNotFoundError(
            f"the model {source} is not a folder, and the hub did not supply it ({cause})"
        ) from error


@functools.lru_cache(maxsize=1)
def _answers(endpoint: str, _minute: int) -> bool:
    import huggingface_hub

    answered = threading.Event()

    def ask() -> None:  # in a thread, as no timeout covers looking up the host
        with contextlib.suppress(Exception):
            huggingface_hub.get_session().head(endpoint, timeout=_PATIENCE)
            answered.set()

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(_PATIENCE)
    return answered.is_set()
