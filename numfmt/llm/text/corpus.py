"""The text in a file: plain, or a field of its records. Its name says which."""

import bz2
import codecs
import contextlib
import csv
import functools
import gzip
import io
import json
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.faults import blaming, refuse_lfs_pointer

Records = Iterator[tuple[str, Any]]  # each with its place in the file
_USUAL_FIELDS = "text", "messages", "conversations", "conversation"
_PIECE = 2**12  # characters


class Corpus(NamedTuple):
    """`field` names the records' text or conversation. `model` has the chat template."""

    path: Path
    field: str | None = None
    model: Source | None = None

    def __str__(self) -> str:
        return str(self.path)

    def pieces(self) -> Iterator[str]:
        """Read as they are needed. Records are joined by empty lines."""
        refuse_lfs_pointer(self.path)
        name = Path(self.path.name.lower())
        unpacked = _COMPRESSIONS.get(name.suffix)
        records = _RECORDS.get(Path(name.stem).suffix if unpacked else name.suffix)
        if records is None and self.field is not None:
            raise ValueError(f"--field is for records ({', '.join(_RECORDS)}), not {self.path}")
        # The libraries' errors share no base class.
        with self.path.open("rb") as stored, blaming(self.path, Exception):
            file = unpacked(stored) if unpacked else stored
            try:
                yield from self._documents(records(file)) if records else _plain(file)
            except UnicodeDecodeError as error:
                raise ValueError(f"it is not UTF-8 text ({error.reason})") from error

    def _documents(self, records: Records) -> Iterator[str]:
        from numfmt.llm.text import chat

        renderer, separator = functools.cache(lambda: chat.renderer(self.model)), ""
        for place, record in records:
            value = self._field_of(record, place) if isinstance(record, dict) else record
            if value is None:
                continue
            is_chat = isinstance(value, list) and value and all(isinstance(m, dict) for m in value)
            if not (is_chat or isinstance(value, str)):
                raise ValueError(f"{place} holds neither a text nor a list of messages")
            render = renderer() if is_chat else str
            try:
                text = render(value).replace("\r\n", "\n")
                text.encode()  # half a surrogate pair is valid JSON, but no text
            except KeyError as error:
                raise ValueError(f"a message in {place} has no {error}") from error
            except Exception as error:  # a template may raise anything
                raise ValueError(f"{place} gives no text ({error})") from error
            yield separator + text
            separator = "\n\n"

    def _field_of(self, record: dict[str, Any], place: str) -> Any:
        wanted = _USUAL_FIELDS if self.field is None else [self.field]
        if not (present := [record[name] for name in wanted if name in record]):
            found = ", ".join(map(repr, [*record][:12])) or "none"
            raise ValueError(f"{place} has no field {wanted[0]!r}; --field picks one of: {found}")
        return next(filter(None, present), present[0])


def _decoded(file: Any) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, "utf-8-sig")


def _plain(file: Any) -> Iterator[str]:
    return iter(functools.partial(_decoded(file).read, _PIECE), "")


def _json_lines(file: Any) -> Records:
    for number, line in enumerate(_decoded(file), 1):
        try:
            yield from [(f"line {number}", json.loads(line))] if line.strip() else ()
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg})") from error


def _json(file: Any) -> Records:
    """An array, or records one after another, as in C4."""
    import ijson

    file.read(3 * file.peek(3).startswith(codecs.BOM_UTF8))
    is_array = file.peek(_PIECE).lstrip().startswith(b"[")
    return _numbered(ijson.items(file, "item" * is_array, multiple_values=True, use_float=True))


def _parquet(file: Any) -> Records:
    import pyarrow.parquet

    batches = pyarrow.parquet.ParquetFile(file, buffer_size=2**20).iter_batches(64)
    return _numbered(record for batch in batches for record in batch.to_pylist())


def _table(dialect: str, file: Any) -> Records:
    with contextlib.ExitStack() as undo:
        undo.callback(csv.field_size_limit, csv.field_size_limit(2**30))
        yield from _numbered(csv.DictReader(_decoded(file), dialect=dialect))


def _numbered(records: Iterator[Any]) -> Records:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _zstandard(file: Any) -> Any:
    import zstandard

    reader: Any = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return io.BufferedReader(reader)


_COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
}
_RECORDS: dict[str, Callable[[Any], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": functools.partial(_table, "excel"),
    ".tsv": functools.partial(_table, "excel-tab"),
}


def at_least(pieces: Iterator[str], characters: int) -> str:
    """Or all that is left."""
    taken = []
    while characters > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        characters -= len(piece)
    return "".join(taken)
