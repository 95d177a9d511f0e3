"""Turns a file of plain text or of records into token sequences."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxcomp.llm import documents, layouts, records, repeats
from jaxcomp.llm.documents import Document
from jaxcomp.llm.progress import LOG
from jaxcomp.llm.tokenizer import Tokenizer

# Tokens near the point where a text was cut may not be those of the whole text.
_MARGIN = 1024
# How many records decide which column has the text, and whether cutting spoils a file.
_SAMPLE = 32


class _Encoded(NamedTuple):
    """A record's place, all its tokens, and about how many of them are a system prompt."""

    place: str
    ids: list[int]
    system: int


def read(
    path: Path, tokenizer: Tokenizer, count: int, length: int, column: str | None = None
) -> list[list[int]]:
    """Returns a file's first `count` sequences, or as many as it has."""
    with contextlib.closing(sequences(path, tokenizer, count, length, column)) as found:
        return list(itertools.islice(found, count))


def sequences(
    path: Path, tokenizer: Tokenizer, expected: int, length: int, column: str | None = None
) -> Generator[list[int], None, None]:
    """Yields a file's sequences. It is read as they are taken, about `expected` at first.

    Plain text is cut into consecutive windows of `length` tokens, with no special tokens. A record
    is one sequence, with its special tokens, cut short at `length`. `column` names the field that
    holds a record's text or conversation.
    """
    with documents.opened(path) as document:
        if document.kind == documents.TEXT and column is None:
            yield from _windows(document, tokenizer, expected, length)
            return
        if document.kind == documents.TEXT:  # Spreadsheets save tab-separated tables as .txt.
            document = document._replace(kind=documents.TSV)
        yield from _cut(_encoded(document, tokenizer, column), path, length)


def require(path: Path, found: int, needed: int, length: int, option: str) -> None:
    """Refuses a file that gave too few sequences."""
    if found >= needed:
        return
    unit, cure = "sequences", f"pass {option} {found}" if found else None
    if path.is_file():  # A pipe cannot be opened again.
        with documents.opened(path) as document:
            plain = document.kind == documents.TEXT
        unit = f"windows of {length} tokens" if plain else "records with text"
        cure = cure or ("lower --length" if plain else None)
    raise ValueError(
        f"{path} is too short: it has {found} {unit}, and needs {needed}. "
        f"Use a longer file{f', or {cure}' if cure else ''}."
    )


def _windows(
    document: Document, tokenizer: Tokenizer, expected: int, length: int
) -> Iterator[list[int]]:
    file, text, ids, done = document.text(), "", list[int](), 0
    while True:
        more = file.read(max(len(text), 6 * (expected * length + _MARGIN)))
        if "\0" in more:
            raise documents.not_text(document.path, "it holds NUL bytes")
        if more:
            text += more
            ids = tokenizer.encode(text)
        while done + length <= len(ids) - (_MARGIN if more else 0):
            yield ids[done : done + length]
            done += length
        if not more:
            return


def _encoded(document: Document, tokenizer: Tokenizer, column: str | None) -> Iterator[_Encoded]:
    found = records.read(document, layouts.COLUMNS if column is None else {column.lower()})
    first = list(itertools.islice(found, 1))
    if column is None and first and not layouts.is_known(first[0][1]):
        first += itertools.islice(found, _SAMPLE - 1)
        if (column := layouts.only_column([record for _, record in first])) is not None:
            LOG.info("Reading the column %r of %s.", column, document.path)
    for place, record in itertools.chain(first, found):
        try:
            yield _encode(tokenizer, place, layouts.content(record, column))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None


def _encode(tokenizer: Tokenizer, place: str, content: str | layouts.Chat) -> _Encoded:
    if isinstance(content, str):
        return _Encoded(place, tokenizer.encode(content, special_tokens=True) if content else [], 0)
    if content.plain and not tokenizer.has_template:
        return _encode(tokenizer, place, content.plain)
    ids = tokenizer.encode_chat(content.messages, tools=content.tools, documents=content.documents)
    opening = content.messages[0]
    system = tokenizer.encode(opening["content"]) if opening["role"] == "system" else []
    return _Encoded(place, ids, len(system))


def _cut(found: Iterable[_Encoded], path: Path, length: int) -> Iterator[list[int]]:
    """Cuts records at `length`, and passes over those that this makes repeats of earlier ones.

    If that is half of them, the rest would not stand for the file, and it is refused.
    """
    seen, whole, kept, passed, longest = repeats.Seen(), set[int](), 0, 0, 0
    for place, ids, system in found:
        sequence, identity = ids[:length], hash(tuple(ids))
        # A long system prompt may open with a line of its own, such as a date.
        skip = length // 5 if system >= repeats.SHARE * length else 0
        if len(ids) > length and identity not in whole and seen.repeats(sequence, skip):
            if not passed:
                LOG.warning(
                    "%s repeats another when cut at %s tokens. Such records are left out.",
                    *(place, length),
                )
            passed, longest = passed + 1, max(longest, len(ids))
            if passed >= max(kept, _SAMPLE):
                break
        elif ids:
            kept += 1
            seen.add(sequence)
            whole.add(identity)
            yield sequence
    if passed >= max(kept, 1):
        raise ValueError(
            f"{passed} of the first {passed + kept} records of {path} repeat another when cut at "
            f"--length {length}, because they share a prefix, such as a system prompt. Shorten the "
            f"prefix, or raise --length: the longest of them has {longest} tokens."
        )
