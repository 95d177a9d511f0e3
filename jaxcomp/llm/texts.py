"""Reads token sequences from plain text, JSON Lines and Parquet."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcomp.llm.progress import LOG
from jaxcomp.llm.tokenizer import Tokenizer

_JSON_LINES = ".jsonl", ".jsonlines", ".ndjson", ".json"
_ARCHIVES = ".gz", ".bz2", ".xz", ".zst", ".zip"
# Tokens near the point where a text was cut may not be those of the whole text.
_MARGIN = 1024


def read(
    path: Path, tokenizer: Tokenizer, count: int, length: int, column: str | None = None
) -> list[list[int]]:
    """Returns a file's first `count` sequences, or as many as it has.

    Plain text is cut into consecutive windows of `length` tokens, with no special tokens. A record
    is one sequence, with its special tokens, cut short at `length`.
    """
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix in _ARCHIVES:
        raise ValueError(f"{path} is compressed. Unpack it first.")
    try:
        if suffix != ".parquet" and suffix not in _JSON_LINES:
            return _windows(path, tokenizer, count, length)
        records = _rows(path) if suffix == ".parquet" else _lines(path)
        if column:
            records = ((place, {"text": record[column]}) for place, record in records)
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
    if text.startswith('{"'):
        LOG.warning("%s is read as plain text. If it is JSON Lines, end its name in .jsonl.", path)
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
    if not isinstance(record, dict):
        raise ValueError(f"{place} has a {type(record).__name__}. Put one object on each line.")
    messages, text, tools = (record.get(key) for key in ("messages", "text", "tools"))
    if not record.keys() & {"messages", "text"} or not isinstance(text, str | None):
        raise ValueError(
            f"{place} needs a string `text` or a list `messages`, and has the fields {[*record]}."
        )
    try:
        if not (isinstance(messages, list | None) and isinstance(tools, list | None)):
            raise ValueError("`messages` and `tools` must be lists of objects.")
        if messages:
            return tokenizer.encode_chat([*map(_message, messages)], tools=tools)
        return tokenizer.encode(text, special_tokens=True) if text and text.strip() else []
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _message(given: Any) -> dict[str, Any]:
    """Returns a message as chat templates expect it: its content one string, and nothing null."""
    fields = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in fields if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if "role" not in message or not isinstance(content, str):
        raise ValueError("each message needs `role` and `content`, and the content must be text.")
    return message | {"content": content}
