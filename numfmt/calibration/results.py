"""What calibration gives for a block, and where finished work is kept."""

import copy
import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from numfmt.calibration.network import Tensors

_FIGURES = "figures"


@dataclasses.dataclass
class BlockResult:
    """A calibrated block. Its figures are by the name of a quantized weight.

    Attributes:
      tensors: all of the block's, with a `QArray` for each quantized weight.
      input_scales: the static scale of each one's inputs.
      sqnr_db: the signal over the error at each one's outputs.
      notes: for each matrix of each one's stack, what its rounding fell back to, or None.
      folded: whether a scale or a rotation was folded, so that weights are not near the original's.
    """

    tensors: Tensors
    input_scales: dict[str, float] = dataclasses.field(default_factory=dict)
    sqnr_db: dict[str, float] = dataclasses.field(default_factory=dict)
    notes: dict[str, list[str | None]] = dataclasses.field(default_factory=dict)
    folded: bool = False

    def as_tensors(self) -> Tensors:
        figures = {name: value for name, value in vars(self).items() if name != "tensors"}
        prefixed = {f"tensor/{name}": tensor for name, tensor in self.tensors.items()}
        return prefixed | {_FIGURES: np.frombuffer(json.dumps(figures).encode(), np.uint8)}

    @classmethod
    def from_tensors(cls, stored: Tensors) -> "BlockResult":
        figures = json.loads(np.asarray(stored[_FIGURES]).tobytes())
        tensors = {k.removeprefix("tensor/"): v for k, v in stored.items() if k != _FIGURES}
        return cls(tensors, **figures)


class Store:
    """Finished work, in memory. A subclass that keeps it in files lets a run resume.

    Work that was done under other settings is never found.
    """

    def __init__(self, *settings: Any) -> None:
        self._key = _digest(settings)
        self._entries: dict[str, Tensors] = {}

    def under(self, *settings: Any) -> "Store":
        """Gives the part of this store for work that depends on these settings too."""
        narrower = copy.copy(self)
        narrower._key = _digest([self._key, settings])
        return narrower

    def has(self, name: str) -> bool:
        return self.full_name(name) in self._entries

    def get(self, name: str) -> Tensors:
        return self._entries[self.full_name(name)]

    def put(self, name: str, tensors: Tensors) -> None:
        self._entries[self.full_name(name)] = tensors

    def array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Gives one array, which is computed unless it was kept."""
        if not self.has(name):
            self.put(name, {name: compute()})
        return np.asarray(self.get(name)[name])

    def full_name(self, name: str) -> str:
        return f"{self._key}-{name}"


def _digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, default=_in_full).encode()).hexdigest()[:16]


def _in_full(setting: Any) -> Any:
    """A format's or a scheme's repr is only a summary, so their fields are spelled out."""
    if dataclasses.is_dataclass(setting):
        return [type(setting).__name__, vars(setting)]
    return repr(setting)
