"""The text in a file: plain, or a field of its records. Its name says which."""

import codecs
import functools
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fsspec.compression
import fsspec.utils

from numfmt.checkpoints.faults import blaming, refuse_lfs_pointer
from numfmt.llm.stored import StoredModel
from numfmt.llm.text import chat, tables

Records = Iterator[tuple[str, Any]]  # each with its place in the file
Wanted = Callable[[str], bool]  # whether a field's name is that of the text
_USUAL_FIELDS = "text", "messages", "conversations", "conversation"
_PIECE = 2**12  # characters


class Corpus(NamedTuple):
    """`field` names the records' text or conversation. `model` has the chat template."""

    path: Path
    field: str | None = None
    model: StoredModel | None = None

    def __str__(self) -> str:
        return str(self.path)

    def pieces(self) -> Iterator[str]:
        """Read as they are needed. Records are joined by empty lines."""
        refuse_lfs_pointer(self.path)
        name = Path(self.path.name.lower())
        compression = fsspec.utils.infer_compression(name.name)
        if compression == "zip":  # fsspec would read only its first file, and say nothing
            raise ValueError(f"{self.path} is an archive; unpack it, and name the file to read")
        records = _RECORDS.get(Path(name.stem).suffix if compression else name.suffix)
        if records is None and self.field is not None:
            raise ValueError(f"--field is for records ({', '.join(_RECORDS)}), not {self.path}")
        # The libraries' errors share no base class.
        with self.path.open("rb") as stored, blaming(self.path, Exception):
            unpacked = fsspec.compression.compr[compression](stored, mode="rb")
            file = io.BufferedReader(unpacked)  # not every decompressor can peek
            try:
                yield from (
                    self._documents(records(file, self._is_wanted)) if records else _plain(file)
                )
            except UnicodeDecodeError as error:
                raise ValueError(f"it is not UTF-8 text ({error.reason})") from error

    def _documents(self, records: Records) -> Iterator[str]:
        renderer = functools.cache(lambda: chat.renderer(self.model))
        separator = ""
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

    @property
    def _wanted(self) -> tuple[str, ...]:
        return _USUAL_FIELDS if self.field is None else (self.field,)

    def _is_wanted(self, name: str) -> bool:
        return _loosely(name) in map(_loosely, self._wanted)

    def _field_of(self, record: dict[str, Any], place: str) -> Any:
        """A field of exactly the wanted name comes before one that differs in case or spaces."""
        wanted = self._wanted
        present = [record[name] for name in wanted if name in record]
        present = present or [value for name, value in record.items() if self._is_wanted(name)]
        if not present:
            found = ", ".join(map(repr, [*record][:12])) or "none"
            raise ValueError(f"{place} has no field {wanted[0]!r}; --field picks one of: {found}")
        return next(filter(None, present), present[0])


def _loosely(name: str) -> str:
    return name.strip().casefold()


def _decoded(file: Any) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, "utf-8-sig")


def _plain(file: Any) -> Iterator[str]:
    return iter(functools.partial(_decoded(file).read, _PIECE), "")


def _json_lines(file: Any, _: Wanted) -> Records:
    """Each line is parsed alone, since ijson tells no line numbers and refuses Python's NaN."""
    for number, line in enumerate(_decoded(file), 1):
        try:
            yield from [(f"line {number}", json.loads(line))] if line.strip() else ()
        except json.JSONDecodeError as error:
            advice = "; a file that holds one array ends in .json" if line[0] == "[" else ""
            raise ValueError(f"line {number} is not JSON ({error.msg}){advice}") from error


def _json(file: Any, _: Wanted) -> Records:
    """An array, or records one after another, as in C4."""
    import ijson

    file.read(3 * file.peek(3).startswith(codecs.BOM_UTF8))
    prefix = "item" if file.peek(_PIECE).lstrip().startswith(b"[") else ""
    try:
        yield from _numbered(ijson.items(file, prefix, multiple_values=True, use_float=True))
    except ijson.JSONError as error:  # its message draws an arrow, over several lines
        cause, *drawing = str(error).splitlines()
        near = f", near {drawing[0].strip()!r}" if drawing else ""
        raise ValueError(f"it is not JSON ({cause}{near})") from error


def _parquet(file: Any, _: Wanted) -> Records:
    import pyarrow.parquet

    batches = pyarrow.parquet.ParquetFile(file, buffer_size=2**20).iter_batches(64)
    return _numbered(record for batch in batches for record in batch.to_pylist())


def _table(file: Any, is_wanted: Wanted) -> Records:
    return tables.records(_decoded(file), is_wanted)


def _numbered(records: Iterator[Any]) -> Records:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


_RECORDS: dict[str, Callable[[Any, Wanted], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": _table,
    ".tsv": _table,
}


def at_least(pieces: Iterator[str], characters: int) -> str:
    """Or all that is left."""
    taken = []
    while characters > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        characters -= len(piece)
    return "".join(taken)
