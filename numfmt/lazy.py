"""Names that a package exports, but imports only on first use.

A package lists them once, as ordinary imports that type checkers and the manual can see:

    if TYPE_CHECKING:
        from numfmt.calibration import calibrate
    else:
        __getattr__, __dir__ = lazy.exports(__name__)

The lazy_loader library does this job, but `make gpu` must import numfmt on a machine that has only
JAX, Flax and pytest, and no network to install more.
"""

import ast
import importlib
import sys
from collections.abc import Callable


def exports(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a `__getattr__` and a `__dir__` that serve the deferred imports of `package`."""
    homes = deferred_imports(package)
    namespace = vars(sys.modules[package])

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return importlib.import_module(f"{package}.{name}")
        namespace[name] = getattr(importlib.import_module(homes[name]), name)
        return namespace[name]

    def names() -> list[str]:
        return sorted({*namespace, *homes})

    return load, names


def deferred_imports(package: str) -> dict[str, str]:
    """Map each name that `package` imports under `if TYPE_CHECKING` to the module it comes from."""
    module = sys.modules[package]
    source = module.__loader__.get_source(package)  # type: ignore[union-attr]
    homes: dict[str, str] = {}
    for block in ast.parse(source).body:
        if isinstance(block, ast.If) and ast.unparse(block.test) == "TYPE_CHECKING":
            for statement in block.body:
                assert isinstance(statement, ast.ImportFrom) and statement.module
                homes |= {alias.name: statement.module for alias in statement.names}
    return homes
