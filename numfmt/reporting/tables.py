"""Tables as text and as HTML. Names from files stay text in both."""

import html
import io
import re
from collections.abc import Iterable, Sequence

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters spelled out, since files may hold any."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def as_html(text: str) -> str:
    """Notebooks typeset what lies between dollar signs, unless its element has these classes."""
    attributes = 'class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap"'
    return f"<span {attributes}>{html.escape(printable(text))}</span>"


def number(value: float | None, spec: str, suffix: str = "") -> str:
    return "-" if value is None else f"{value:{spec}}{suffix}"


class Table:
    """The first `left` columns align left. No cell is cut or read as markup."""

    def __init__(
        self, headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1
    ) -> None:
        self.headers, self.rows = headers, [*rows]
        self.sides = ["left" if index < left else "right" for index in range(len(headers))]

    def text(self) -> str:
        import rich.box
        import rich.console
        import rich.table

        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for header, side in zip(self.headers, self.sides, strict=True):
            table.add_column(printable(header), justify=side)  # type: ignore[arg-type]
        for row in self.rows:
            table.add_row(*map(printable, row))
        rich.console.Console(
            file=(text := io.StringIO()),
            markup=False,
            emoji=False,
            highlight=False,
            color_system=None,
            force_jupyter=False,
            width=10**4,
        ).print(table)
        return text.getvalue().removesuffix("\n")

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            each = zip(cells, self.sides, strict=True)
            tags = (f'<{tag} style="text-align: {s}">{as_html(c)}</{tag}>' for c, s in each)
            return f"<tr>{''.join(tags)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><thead>{line('th', self.headers)}</thead><tbody>{body}</tbody></table>"
