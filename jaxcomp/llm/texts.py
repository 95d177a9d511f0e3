"""Reads token sequences from plain text, JSON Lines and Parquet."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcomp.llm.tokenizer import Tokenizer

_JSON_LINES = ".jsonl", ".ndjson", ".json"
# Tokens near the point where a text was cut may not be those of the whole text.
_MARGIN = 1024


def read(path: Path, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    """Returns a file's first `count` sequences, or as many as it has.

    Plain text is cut into consecutive windows of `length` tokens, with no special tokens. A record
    is one sequence, with its special tokens, cut short at `length`.
    """
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    try:
        if suffix != ".parquet" and suffix not in _JSON_LINES:
            return _windows(path, tokenizer, count, length)
        records = _rows(path) if suffix == ".parquet" else _lines(path)
        sequences = (_encode(tokenizer, *record)[:length] for record in records)
        return list(itertools.islice(filter(None, sequences), count))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def require(path: Path, found: int, needed: int, length: int, option: str) -> None:
    """Refuses a file that gave too few sequences."""
    if found < needed:
        records = path.suffix.lower() in (".parquet", *_JSON_LINES)
        unit = "records with text" if records else f"windows of {length} tokens"
        cure = f"pass {option} {found}" if found else None if records else "lower --length"
        raise ValueError(
            f"{path} is too short: it has {found} {unit}, and needs {needed}. "
            f"Use a longer file{f', or {cure}' if cure else ''}."
        )


def _windows(path: Path, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    text, ids, needed = "", list[int](), count * length + _MARGIN
    with path.open(encoding="utf-8-sig") as file:
        while len(ids) < needed and (more := file.read(max(len(text), 6 * needed))):
            if "\0" in more:
                raise ValueError(
                    f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8."
                )
            text += more
            ids = tokenizer.encode(text)
    return [ids[i * length : (i + 1) * length] for i in range(min(count, len(ids) // length))]


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            place = f"Line {number} of {path}"
            try:
                if line.strip():
                    yield place, json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise ValueError(
                    f"{place} is not JSON ({cause}). Put one object on each line."
                ) from None


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Reading Parquet needs pyarrow, from jaxcomp's `parquet` extra.") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
            yield from ((f"Row {number} of {path}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


def _encode(tokenizer: Tokenizer, place: str, record: Any) -> list[int]:
    fields = record if isinstance(record, dict) else {}
    messages, text = fields.get("messages"), fields.get("text")
    if messages is None and not isinstance(text, str):
        has = f"the fields {list(fields)}" if fields else f"a {type(record).__name__}"
        raise ValueError(f"{place} needs a string `text` or a list `messages`, and has {has}.")
    if messages is not None and not (
        isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages)
    ):
        raise ValueError(
            f"{place}: `messages` must be a list of objects with `role` and `content`."
        )
    try:
        if messages:
            return tokenizer.encode_chat(messages, tools=fields.get("tools"))
        return tokenizer.encode(text, special_tokens=True) if text and text.strip() else []
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
