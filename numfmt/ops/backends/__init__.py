"""The table of back ends, and the choice among them."""

from typing import Any

from numfmt.lossless import Compressed
from numfmt.ops.backends import native, pallas, xla
from numfmt.ops.choice import Backend, Choice, Implementation, Problem
from numfmt.ops.layouts.unpacked import interchanged

# In order of preference. XLA takes everything, so what follows it runs only when it is named.
BACKENDS: dict[Implementation, Backend] = {
    each.name: each
    for each in [
        pallas.PALLAS,
        native.NATIVE,
        xla.XLA,
        pallas.INTERPRET,
    ]
}


def named(name: Implementation) -> Backend:
    """Look up a back end, or raise a `ValueError` that lists them."""
    if name not in BACKENDS:
        raise ValueError(f"unknown implementation {name!r}; use None or {', '.join(BACKENDS)}")
    return BACKENDS[name]


def choose(wanted: Implementation | None, problem: Problem) -> Choice:
    """Resolve `implementation=`. A named back end that cannot run is a `ValueError`."""
    if wanted is not None:
        backend = named(wanted)
        answer = backend.choose(problem, True)
        if isinstance(answer, Choice) and problem.platform not in backend.platforms:
            answer = f"the operands are not on a {' or '.join(backend.platforms)} device"
        if isinstance(answer, str):
            raise ValueError(f"implementation={wanted!r} cannot run: {answer}")
        return answer
    obstacles: list[str] = []
    for backend in BACKENDS.values():
        if problem.platform not in backend.platforms:
            continue
        answer = backend.choose(problem, False)
        if isinstance(answer, Choice):
            reason = "; ".join(obstacles) or answer.reason
            return Choice(answer.implementation, reason, answer._config)
        obstacles.append(answer)
    raise AssertionError("XLA takes every problem")


def laid_out(w: Any, choice: Choice, outputs: int) -> Any:
    """Return one matrix, given in any layout, in one that the chosen back end reads."""
    if isinstance(w, BACKENDS[choice.implementation].layouts):
        return w
    return own_layout(w, choice, outputs)


def own_layout(w: Any, choice: Choice, outputs: int) -> Any:
    """Return one matrix in the back end's best layout, even if it could read the present one."""
    source = w if isinstance(w, Compressed) else interchanged(w, outputs)
    return BACKENDS[choice.implementation].lay_out(source, choice._config)
