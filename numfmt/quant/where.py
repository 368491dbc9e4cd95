"""`where=`: a function that gets a name, and says whether to take what has it."""

import inspect
from collections.abc import Callable
from typing import Any

Where = Callable[..., Any]


def predicate(where: Where | None, offers_value: bool = True) -> Callable[[str, Any], bool]:
    """As a function of the name and the value, which `where` gets if it has a place for it.

    Without `offers_value`, only a function that cannot do without gets a second argument.
    """
    if where is None:
        return lambda name, value: True
    if not callable(where):
        raise TypeError(f"where is a function of a name, not a {type(where).__name__}")
    both = _takes(where, 2) and ((offers_value and not _is_builtin(where)) or not _takes(where, 1))
    return lambda name, value: bool(where(name, value) if both else where(name))


def _is_builtin(function: Where) -> bool:
    """The second argument of a pattern's `match` is a position."""
    return inspect.isbuiltin(function) or inspect.ismethodwrapper(function)


def _takes(function: Where, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        return count == 1
    return True
