"""Ours against the fastest form of each peer, from the same interleaved rounds."""

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from numfmt.bench.timing import interleaved

# The modules of the optional peers, and their names.
PEERS = {"qwix": "qwix", "torch": "torch", "zipnn": "ZipNN", "llama_cpp": "llama-cpp-python"}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Median milliseconds, ours and a peer's. `bandwidth_share` is of the fastest reader's rate."""

    work: str
    ms: float
    peer: str
    peer_ms: float
    bandwidth_share: float | None = None

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


class Form(NamedTuple):
    """`run` does the work `times` times, and each time reads `nbytes` from memory."""

    run: Callable[[], Any]
    times: int = 1
    nbytes: int = 0


def has(peer: str) -> bool:
    return importlib.util.find_spec(peer) is not None


def threads() -> int:
    """As many as XLA starts."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def jitted(function: Callable[..., Any], *arguments: Any) -> Form:
    return Form(functools.partial(jax.jit(function), *arguments))


def compared(
    work: str, ours: Form, peers: Mapping[str, Mapping[str, Form]], rounds: int
) -> list[Comparison]:
    """One for each peer that has a form."""
    named = {(peer, name): form for peer in peers for name, form in peers[peer].items()}
    forms: dict[Any, Form] = {None: ours, **named}
    times = interleaved({key: form.run for key, form in forms.items()}, rounds)
    ms = {key: 1e3 * times[key].median / form.times for key, form in forms.items()}
    rates = {key: form.nbytes / ms[key] for key, form in forms.items()}
    others = max((rates[key] for key in named), default=0)
    share = rates[None] / others if ours.nbytes and others else None
    fastest = (min(((p, name) for name in peers[p]), key=ms.__getitem__) for p in peers if peers[p])
    return [Comparison(work, ms[None], " ".join(key).strip(), ms[key], share) for key in fastest]
