"""The rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import contextlib
import csv
import itertools
from collections.abc import Callable, Iterator
from typing import Any

Record = tuple[str, dict[str, str | None]]  # a row's place in the file, and its cells by column
_TITLE_LINES = 20  # that may stand above the header
_NO_DELIMITER = "\x1f"  # for a table of one column, whose cells may hold any of the usual ones


def records(lines: Iterator[str], is_wanted: Callable[[str], bool]) -> Iterator[Record]:
    """The rows under the header, which is the line that has a column that `is_wanted`.

    A blank cell is None.
    """
    numbered = enumerate(lines, 1)
    with contextlib.ExitStack() as undo:
        undo.callback(csv.field_size_limit, csv.field_size_limit(2**30))
        top = [*itertools.islice(numbered, _TITLE_LINES)]
        if not (filled := [(number, line) for number, line in top if line.strip(",;\t\n ")]):
            return
        number, header = _header(filled, is_wanted)
        dialect, columns = _dialect(header), _cells(header)
        for place, cells in _rows(itertools.chain(top[number:], numbered), dialect, len(columns)):
            values = [cell if cell.strip() else None for cell in cells]
            if any(values[len(columns) :]):
                raise ValueError(
                    f"line {place} has {len(cells)} cells, but the header, {header.strip()!r}, has "
                    f"{len(columns)}; a cell that holds {dialect['delimiter']!r} needs quotes"
                )
            yield f"line {place}", dict(itertools.zip_longest(columns, values[: len(columns)]))


def _dialect(header: str) -> dict[str, Any]:
    """Only the header is sniffed, since the texts under it hold every kind of punctuation."""
    try:
        sniffed = csv.Sniffer().sniff(header, ",;\t")
    except csv.Error:
        return {"delimiter": _NO_DELIMITER}
    return {"delimiter": sniffed.delimiter, "skipinitialspace": sniffed.skipinitialspace}


def _cells(line: str) -> list[str]:
    return next(csv.reader([line], **_dialect(line)))


def _header(filled: list[tuple[int, str]], is_wanted: Callable[[str], bool]) -> tuple[int, str]:
    """The first line, unless it is a title and a later line names the wanted column."""
    for index, (number, line) in enumerate(filled):
        if not any(map(is_wanted, _cells(line))):
            continue
        # Under a line of several cells, or in a single column, this one could be a row of data.
        above = [[*filter(str.strip, _cells(title))] for _, title in filled[:index]]
        if above and (len(_cells(line)) == 1 or max(map(len, above)) > 1):
            raise ValueError(
                f"it starts with {filled[0][1].strip()!r}, and line {number} looks like its "
                "header; remove any title above the header, or name a column of line 1 with --field"
            )
        return number, line
    return filled[0]


def _rows(
    lines: Iterator[tuple[int, str]], dialect: dict[str, Any], width: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of its first line.

    Spreadsheets quote a cell that holds a quote, and many scripts do not. Where the quoting of a
    row is broken, its quotes are therefore text, and the row is one line.
    """
    returned: list[tuple[int, str]] = []  # lines that an open quote ran over, last first
    taken: list[tuple[int, str]] = []

    def next_line() -> str | None:
        entry = returned.pop() if returned else next(lines, None)
        if entry is None:
            return None
        taken.append(entry)
        return entry[1]

    def unquoted(line: str) -> list[str]:
        return next(csv.reader([line], quoting=csv.QUOTE_NONE, **dialect))

    def is_a_row(line: str) -> bool:
        cells = unquoted(line)
        return len(cells) == width > 1 and bool(cells[0].strip())

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(iter(next_line, None), strict=True, **dialect), None)
        except csv.Error:
            cells = None
        if not taken:
            return
        number, first = taken[0]
        # Two lone quotes look like one quoted cell, but each line between them is a whole row.
        joins_rows = len(taken) > 1 and all(is_a_row(line) for _, line in taken)
        if cells is None or (joins_rows and dialect["delimiter"] == "\t"):
            cells = unquoted(first)
            returned.extend(reversed(taken[1:]))
        yield number, cells
