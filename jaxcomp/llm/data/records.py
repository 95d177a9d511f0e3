"""Reads the records of JSON, CSV, TSV and Parquet files, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from jaxcomp.llm.data import documents, layouts
from jaxcomp.llm.data.documents import Document, Kind

# A place in a file, as a message names it, and the value there.
Record = tuple[str, Any]

# The most characters in a JSON record or a table's cell.
_LONGEST = 2**26
_CHUNK = 2**16
# How many lines of a table decide its dialect and its header.
_PREVIEW = 200
_DELIMITERS = {documents.CSV: ",;\t|", documents.TSV: "\t,;"}
_WRAPPERS = "data", "examples", "records", "rows", "train"
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their byte order marks.


def read(document: Document, columns: Collection[str]) -> Iterator[Record]:
    """Yields each record. One of `columns`, in lower case, marks a header that is under a title."""
    return _READERS[document.kind](document, columns)


class _Json:
    """A cursor in a stream of JSON, which keeps little more than one value in memory."""

    def __init__(self, document: Document) -> None:
        self._path, self._file = document.path, document.text()
        self._text, self._at, self._line = "", 0, 1

    def place(self) -> str:
        return f"Line {self._line} of {self._path}"

    def peek(self) -> str:
        """Moves to the next character that is not a space, and returns it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._extend():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        """Passes a bracket or a comma, if it comes next."""
        if found := self.peek() == mark:
            self._at += 1
        return found

    def value(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except RecursionError:
                raise self.error("nested too deeply") from None
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - len(r"\ud800\udc00")
                if (near_end or error.msg.startswith("Unterminated")) and self._extend():
                    continue
                self._move(error.pos)
                raise self.error(error.msg.removesuffix(" at")) from None
            place = self.place()
            self._move(end)
            return place, value

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.place()} is not JSON ({cause}).")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        if (held := len(self._text) - self._at) >= _LONGEST:
            raise ValueError(f"{self.place()} starts a record of over {_LONGEST:,} characters.")
        if more := self._file.read(min(max(held, _CHUNK), _LONGEST - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _json(document: Document, columns: Collection[str]) -> Iterator[Record]:
    """Values one after another, as in JSON Lines. An array gives its items.

    An array of messages or of token ids is one record.
    """
    stream = _Json(document)

    def items() -> Iterator[Record]:
        for number in itertools.count(1):
            if stream.take("]"):
                return
            if number > 1 and not stream.take(","):
                raise stream.error("Expecting ',' or ']'")
            place, value = stream.value()
            yield f"{place} (item {number})", value

    while stream.peek():
        place = stream.place()
        if stream.take("["):
            array = items()
        elif (inner := _unwrapped(value := stream.value()[1], columns)) is not None:
            array = ((f"{place} (item {n})", item) for n, item in enumerate(inner, 1))
        else:
            yield place, value
            continue
        first = list(itertools.islice(array, 1))
        head = first[0][1] if first else None
        if type(head) is int or (layouts.opens_chat(head) and not _has_column(head or {}, columns)):
            yield place, [value for _, value in itertools.chain(first, array)]
        else:
            yield from itertools.chain(first, array)


def _unwrapped(value: Any, columns: Collection[str]) -> list[Any] | None:
    """The array in an object such as {"version": 1, "data": [...]}, which is no record itself."""
    if not isinstance(value, dict) or _has_column(value, columns):
        return None
    arrays = [name for name in value if isinstance(value[name], list)]
    return value[arrays[0]] if len(arrays) == 1 and arrays[0] in _WRAPPERS else None


def _has_column(record: dict[str, Any], columns: Collection[str]) -> bool:
    return any(name.lower() in columns for name in record)


def _table(document: Document, columns: Collection[str]) -> Iterator[Record]:
    file = document.text()
    preview = list(itertools.islice(file, _PREVIEW))
    dialect, above = _dialect(document.kind, preview, columns)
    reader = csv.reader(itertools.chain(preview[above:], file), strict=True, **dialect)
    header, line = None, above + 1
    try:
        for row in _rows(reader):
            place, line = f"Line {line} of {document.path}", above + reader.line_num + 1
            if header is None:
                header, names = row, [name.strip() for name in row]
                known = [name.lower() for name in names if name.lower() in columns]
                if len(known) > len({*known}):
                    raise ValueError(f"{place} names a column twice: {names}. Rename one.")
            elif _filled(row[len(header) :]):
                raise ValueError(
                    f"{place} has {len(row)} fields, but the header has {len(header)}: {names}. "
                    f"Start with the columns' names, and quote text that holds "
                    f"{dialect['delimiter']!r}."
                )
            elif _filled(row) and row != header:
                yield place, dict(itertools.zip_longest(names, row[: len(names)]))
    except csv.Error as error:
        place, kind = f"Line {line} of {document.path}", document.kind.name
        raise ValueError(f"{place} is not {kind} ({error}). Check its quotes.") from None


def _dialect(kind: Kind, lines: list[str], columns: Collection[str]) -> tuple[dict[str, Any], int]:
    """Returns the csv module's settings for a table, and the number of lines above its header."""

    def cells(line: str, delimiter: str) -> list[str]:
        return _filled(next(_rows(csv.reader([line], delimiter=delimiter)), []))

    def has_column(line: str, delimiter: str) -> bool:
        return any(cell.lower() in columns for cell in cells(line, delimiter))

    options = _DELIMITERS[kind]
    filled = [i for i, line in enumerate(lines) if line.strip(options + ' "\n')]
    if not filled:
        return {"delimiter": options[0]}, 0
    above = filled[0]
    for i in filled:  # A title has one cell.
        if any(has_column(lines[i], each) for each in options):
            above = i
            break
        if any(len(cells(lines[i], each)) > 1 for each in options):
            break
    header, first = (*(lines[i] for i in filled if i >= above), "")[:2]
    delimiter = max(options, key=lambda each: (header.count(each), len(cells(first, each))))
    delimiter = max(delimiter + options, key=lambda each: has_column(header, each))
    if delimiter not in header and has_column(header, delimiter):
        delimiter = "\0"  # A lone column is whole lines, whichever delimiter its writer had.
    dialect: dict[str, Any] = {"delimiter": delimiter}
    dialect["skipinitialspace"] = 0 < header.count(delimiter) == header.count(delimiter + " ")
    if kind == documents.TSV:  # Some writers of TSV quote their fields, and some never do.
        reader = csv.reader(lines[above:], strict=True, **dialect)
        try:
            list(_rows(reader))
        except csv.Error:
            if len(lines) < _PREVIEW or above + reader.line_num < _PREVIEW:
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect, above


def _rows(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """Lifts the csv module's limit on a field, which is the whole process's, for each row."""
    while True:
        usual = csv.field_size_limit(_LONGEST)
        try:
            row = next(reader, None)
        finally:
            csv.field_size_limit(usual)
        if row is None:
            return
        yield row


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _parquet(document: Document, columns: Collection[str]) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Reading Parquet needs pyarrow, from jaxcomp's `parquet` extra.") from None
    path = document.path
    try:
        with pyarrow.parquet.ParquetFile(document.file.buffer) as file:
            rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
            yield from ((f"Row {number} of {path}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


_READERS: dict[Kind, Callable[[Document, Collection[str]], Iterator[Record]]] = {
    documents.JSON: _json,
    documents.CSV: _table,
    documents.TSV: _table,
    documents.PARQUET: _parquet,
}
