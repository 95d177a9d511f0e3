"""Turns plain text or records, from a file or from Python, into token sequences."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from jaxcomp.llm.data import documents, iterables, layouts, records, repeats
from jaxcomp.llm.data.documents import Document
from jaxcomp.llm.data.records import Record
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io import files
from jaxcomp.llm.options import Text
from jaxcomp.llm.progress import LOG
from jaxcomp.spelling import option

# Tokens near the point where a text was cut may not be those of the whole text.
_MARGIN = 1024
# How many records decide which column has the text, and whether cutting spoils a file.
_SAMPLE = 32
# After so many empty records in a row, an iterable may never give another.
_MOST_EMPTY = 100_000
# A record's place, and all its tokens.
_Encoded = tuple[str, list[int]]


def file_of(text: Text | None) -> Path | None:
    """Returns the file that `text` names, or None if it is not a name."""
    if not isinstance(text, str | os.PathLike):
        return None
    path = files.local(text)
    if isinstance(text, str) and not os.path.exists(path):
        raise FileNotFoundError(
            f"There is no file {text!r:.200}. A string names a file. Pass text "
            "itself as a list of strings, and a dataset as an object."
        )
    return path


def name_of(text: Text) -> str:
    """What messages call it."""
    return str(file_of(text) or iterables.NAME)


def read(
    text: Text, tokenizer: Tokenizer, count: int, length: int, column: str | None = None
) -> list[list[int]]:
    """Returns the first `count` sequences, or as many as there are."""
    with contextlib.closing(sequences(text, tokenizer, count, length, column)) as found:
        return list(itertools.islice(found, count))


def sequences(
    text: Text, tokenizer: Tokenizer, expected: int, length: int, column: str | None = None
) -> Generator[list[int], None, None]:
    """Yields the sequences of a text. It is read as they are taken, about `expected` at first.

    Plain text is cut into consecutive windows of `length` tokens, with no special tokens, and so
    is a flat array of tokens. A record is one sequence, with its special tokens, cut short at
    `length`. `column` names the field that holds a record's text, chat or tokens.
    """
    if (path := file_of(text)) is None:
        yield from _from_python(text, tokenizer, length, column)
        return
    with documents.opened(path) as document:
        if document.kind == documents.TEXT and column is None:
            yield from _windows(document, tokenizer, expected, length)
            return
        if document.kind == documents.TEXT:  # Spreadsheets save tab-separated tables as .txt.
            document = document._replace(kind=documents.TSV)
        LOG.info("Reading %s as %s records.", path, document.kind.name)
        found = records.read(document, layouts.COLUMNS if column is None else {column.lower()})
        yield from _cut(_encoded(found, str(path), tokenizer, column), str(path), length)


def require(text: Text, found: int, needed: int, length: int, count: str) -> None:
    """Refuses a text that gave too few sequences. `count` is the option that says how many."""
    if found >= needed:
        return
    unit, hint = "sequences", f"pass {option(count, found)}" if found else None
    path = file_of(text)
    if path is not None and path.is_file():  # A pipe cannot be opened again.
        with documents.opened(path) as document:
            plain = document.kind == documents.TEXT
        unit = f"windows of {length} tokens" if plain else "records with text"
        hint = hint or (f"lower {option('length')}" if plain else None)
    if isinstance(text, Iterator) and not found:
        hint = "make the iterator again if it has been read before"
    raise ValueError(
        f"{path or iterables.NAME.capitalize()} is too short: it has {found} {unit}, and needs "
        f"{needed}. Use more text{f', or {hint}' if hint else ''}."
    )


def _from_python(
    data: object, tokenizer: Tokenizer, length: int, column: str | None
) -> Iterator[list[int]]:
    items = iterables.items(data)
    first = list(itertools.islice(items, 1))
    items, name = itertools.chain(first, items), iterables.NAME
    if layouts.are_tokens(first):
        windows = _encoded(iterables.windows(items, length), name, tokenizer, column)
        return (ids for _, ids in windows)
    found = _encoded(iterables.records(items), name, tokenizer, column)
    return _cut(_until_barren(found), name, length)


def _until_barren(found: Iterable[_Encoded]) -> Iterator[_Encoded]:
    """Refuses to wait for ever on an endless iterable of empty records."""
    empty = 0
    for place, ids in found:
        if (empty := 0 if ids else empty + 1) >= _MOST_EMPTY:
            raise ValueError(f"{place} is the last of {_MOST_EMPTY:,} empty ones in a row.")
        yield place, ids


def _windows(
    document: Document, tokenizer: Tokenizer, expected: int, length: int
) -> Iterator[list[int]]:
    file, text, ids, done = document.text(), "", list[int](), 0
    length -= len(tokenizer.opening)
    while True:
        more = file.read(max(len(text), 6 * (expected * length + _MARGIN)))
        if "\0" in more:
            raise documents.not_text(document.path, "it holds NUL bytes")
        if more:
            text += more
            ids = tokenizer.encode(text)
        while done + length <= len(ids) - (_MARGIN if more else 0):
            yield tokenizer.opening + ids[done : done + length]
            done += length
        if not more:
            return


def _encoded(
    found: Iterator[Record], name: str, tokenizer: Tokenizer, column: str | None
) -> Iterator[_Encoded]:
    first = list(itertools.islice(found, 1))
    if column is None and first and not layouts.is_known(first[0][1]):
        first += itertools.islice(found, _SAMPLE - 1)
        if (column := layouts.only_column([record for _, record in first])) is not None:
            LOG.info("Reading the column %r of %s.", column, name)
    for place, record in itertools.chain(first, found):
        try:
            yield place, _encode(tokenizer, layouts.content(record, column))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None


def _encode(tokenizer: Tokenizer, content: layouts.Content) -> list[int]:
    if isinstance(content, list):
        return tokenizer.given(content)
    if isinstance(content, str):
        return tokenizer.encode(content, special_tokens=True) if content else []
    if content.plain and not tokenizer.has_template:
        return _encode(tokenizer, content.plain)
    return tokenizer.encode_chat(content.messages, tools=content.tools, documents=content.documents)


def _cut(found: Iterable[_Encoded], name: str, length: int) -> Iterator[list[int]]:
    """Cuts records at `length`, and passes over those that lose new text and become repeats.

    Where most records are over half repeated, that is enough, but a few such are ordinary. If half
    are passed over, the rest would not stand for the text, and it is refused.
    """
    starts, uncut, whole = repeats.Seen(), repeats.Seen(), set[int]()
    kept = passed = alike = longest = 0
    for place, ids in found:
        sequence, digest, share = ids[:length], hash(tuple(ids)), 0.0
        if len(ids) > length and digest not in whole and not uncut.repeated(ids)[length:].all():
            share = starts.repeated(sequence).mean()
        alike += share > 0.5
        if share >= repeats.SHARE or (share > 0.5 and 2 * alike > kept + passed):
            if not passed:
                LOG.warning(
                    "%s mostly repeats others when cut at %s tokens. Such records are left out.",
                    *(place, length),
                )
            passed, longest = passed + 1, max(longest, len(ids))
            if passed >= max(kept, _SAMPLE):
                break
        elif ids:
            kept += 1
            starts.add(sequence)
            uncut.add(ids[: 2 * length])  # A record may be a whole book.
            whole.add(digest)
            yield sequence
    if passed >= max(kept, 1):
        raise ValueError(
            f"{passed} of the first {passed + kept} records of {name} mostly repeat others when "
            f"cut at {option('length', length)}, because they share a prefix, such as a system "
            f"prompt. Shorten the prefix, or raise {option('length')}: the longest of them has "
            f"{longest} tokens."
        )
