"""Reads Python data as a file is read: as records, or as one stream of tokens."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from jaxcomp.llm.data import layouts
from jaxcomp.llm.data.records import Record

NAME = "the data"
_KINDS = "a file, or an iterable of strings, chats, records or token arrays"
# How many elements of a flat array become Python's at a time.
_CHUNK = 4096


def items(data: Any) -> Iterator[Any]:
    """Yields the items of an iterable or the rows of an array, made of Python's own types."""
    kind = type(data).__name__
    if isinstance(data, Mapping):
        if layouts.TOKENS not in data:
            raise TypeError(
                f"The text is a {kind} with the keys {layouts.names(data)}, and must be {_KINDS}. "
                "Pass one of its splits or columns."
            )
        data = [data]  # A tokenizer's batch.
    elif hasattr(data, "columns"):  # Iterating would give its columns or their names.
        raise TypeError(f"The text is a {kind}. Pass one of its columns, or a list of its rows.")
    elif isinstance(data, Set):
        raise TypeError(f"The text is a {kind}, whose order changes from run to run. Pass a list.")
    elif isinstance(data, Sequence) and data and layouts.opens_chat(data[0]):
        data = [data]
    elif getattr(data, "ndim", None) == 1:
        chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
        data = (item for chunk in chunks for item in _plain(chunk))
    elif isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__len__")):
        raise TypeError(f"The text must be {_KINDS}, not of the type {kind}.")
    return map(_plain, data)


def windows(tokens: Iterator[Any], length: int) -> Iterator[Record]:
    """Cuts a stream of tokens into consecutive windows, as plain text is cut."""
    for number in itertools.count(1):
        if len(window := list(itertools.islice(tokens, length))) < length:
            return
        yield f"Window {number} of {NAME}", window


def records(found: Iterable[Any]) -> Iterator[Record]:
    """Yields each item with its place. A batch of token arrays gives a record for each row."""
    for number, item in enumerate(found, 1):
        place = f"Item {number} of {NAME}"
        if _is_batch(item):
            yield from ((place, row) for row in item)
        elif isinstance(item, dict) and _is_batch(item.get(layouts.TOKENS)):
            ids = item[layouts.TOKENS]
            masks = item.get(layouts.MASK) or [None] * len(ids)
            if len(masks) != len(ids):
                raise ValueError(f"{place}: `{layouts.MASK}` needs a row for each row of ids.")
            for row, mask in zip(ids, masks, strict=True):
                yield place, {layouts.TOKENS: row, layouts.MASK: mask}
        else:
            yield place, item


def _is_batch(value: Any) -> bool:
    rows = value if isinstance(value, list) else []
    return bool(rows) and all(isinstance(row, list) for row in rows) and layouts.are_tokens(rows[0])


def _plain(value: Any) -> Any:
    """Turns the arrays of NumPy, JAX and PyTorch into lists, and any mapping into a dict."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(field) for name, field in value.items()}
    if isinstance(value, list | tuple | range):
        return [item if type(item) is int else _plain(item) for item in value]
    return value
