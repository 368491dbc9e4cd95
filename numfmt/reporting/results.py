"""Plain dicts and lists, which print as what a command prints."""

from collections.abc import Iterator
from typing import Any

from numfmt.reporting.tables import Table, as_html, printable

Parts = Iterator[str | Table]


class Printable:
    def _parts(self) -> Parts:
        """Lines and tables."""
        raise NotImplementedError

    def __str__(self) -> str:
        return "\n".join(p.text() if isinstance(p, Table) else printable(p) for p in self._parts())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = self._parts()
        return "".join(
            p.html() if isinstance(p, Table) else f"<div>{as_html(p)}</div>" for p in parts
        )


class Record(dict[str, Any]):
    """A dict whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no {name!r}; these are: {', '.join(self)}")
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Report(Printable, Record):
    """A job's result, with the keys that its command's `--json` writes."""


class Rows(Printable, list[Record]):
    """A job's result that is mostly one table."""
