"""What stands for a lossless layout wherever a scheme may be named."""

import dataclasses
from typing import Any

from numfmt.quant import Scheme, get_scheme


@dataclasses.dataclass(frozen=True)
class Lossless:
    """`layout` is as `compress` takes it."""

    layout: Any

    @property
    def name(self) -> str:
        return "lossless" if self.layout == "auto" else f"lossless-{self.layout}"


Storage = Scheme | Lossless
_NAMED = {each.name: each for each in map(Lossless, ("auto", "fixed", "tiered"))}


def get_storage(storage: Storage | str) -> Storage:
    """As `get_scheme`, with the lossless names too."""
    if isinstance(storage, Lossless):
        return storage
    if isinstance(storage, str) and storage.lower().startswith("lossless"):
        if storage.lower() not in _NAMED:
            raise ValueError(f"unknown layout {storage!r}; use one of {', '.join(_NAMED)}")
        return _NAMED[storage.lower()]
    return get_scheme(storage)
