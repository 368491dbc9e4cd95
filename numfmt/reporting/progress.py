"""A caller's one callback, as a counter for each stage of a job."""

from collections.abc import Callable

Progress = Callable[[str, int, int], object]  # the stage, the work done, and all its work
Advance = Callable[..., None]
Stage = Callable[[str, int], Advance]


def stages(progress: Progress | None) -> Stage:
    """Gives `stage(name, total)`, which returns the function that advances that stage."""
    report = progress or (lambda *_: None)

    def stage(name: str, total: int) -> Advance:
        report(name, done := 0, total)

        def advance(amount: int = 1) -> None:
            nonlocal done
            done += amount
            if amount:
                report(name, done, total)

        return advance

    return stage
