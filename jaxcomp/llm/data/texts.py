"""Turns a file of plain text or of records into token sequences."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from jaxcomp.llm.data import documents, layouts, records, repeats
from jaxcomp.llm.data.documents import Document
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.progress import LOG

# Tokens near the point where a text was cut may not be those of the whole text.
_MARGIN = 1024
# How many records decide which column has the text, and whether cutting spoils a file.
_SAMPLE = 32
# A record's place, and all its tokens.
_Encoded = tuple[str, list[int]]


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
        LOG.info("Reading %s as %s records.", path, document.kind.name)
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
            yield place, _encode(tokenizer, layouts.content(record, column))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None


def _encode(tokenizer: Tokenizer, content: str | layouts.Chat) -> list[int]:
    if isinstance(content, str):
        return tokenizer.encode(content, special_tokens=True) if content else []
    if content.plain and not tokenizer.has_template:
        return _encode(tokenizer, content.plain)
    return tokenizer.encode_chat(content.messages, tools=content.tools, documents=content.documents)


def _cut(found: Iterable[_Encoded], path: Path, length: int) -> Iterator[list[int]]:
    """Cuts records at `length`, and passes over those that lose new text and become repeats.

    Where most records are over half repeated, that is enough, but a few such are ordinary. If half
    are passed over, the rest would not stand for the file, and it is refused.
    """
    starts, uncut, whole = repeats.Seen(), repeats.Seen(), set[int]()
    kept = passed = alike = longest = 0
    for place, ids in found:
        sequence, identity, share = ids[:length], hash(tuple(ids)), 0.0
        if len(ids) > length and identity not in whole and not uncut.repeated(ids)[length:].all():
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
            whole.add(identity)
            yield sequence
    if passed >= max(kept, 1):
        raise ValueError(
            f"{passed} of the first {passed + kept} records of {path} mostly repeat others when "
            f"cut at --length {length}, because they share a prefix, such as a system prompt. "
            f"Shorten the prefix, or raise --length: the longest of them has {longest} tokens."
        )
