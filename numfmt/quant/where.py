"""The `where=` argument: a function that gets a name, and says whether to take what has it."""

import inspect
from collections.abc import Callable

Where = Callable[[str], object]


def predicate(where: Where | None) -> Callable[[str], bool]:
    """Check a user's `where`, and return it as a test of a name. None accepts every name.

    Raises:
      TypeError: if `where` is no function, or cannot be called with a name alone.
    """
    if where is None:
        return lambda name: True
    if not callable(where):
        raise TypeError(f"where is a function of a name, not a {type(where).__name__}")
    try:
        inspect.signature(where).bind("name")
    except ValueError:
        pass  # Some built-in functions publish no signature.
    except TypeError as error:
        raise TypeError(
            f"where is called with a name alone, but this function cannot be ({error}); to choose "
            "by array or by layer, collect the names first and pass lambda name: name in names"
        ) from None
    return lambda name: bool(where(name))
