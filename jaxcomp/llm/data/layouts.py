"""Finds a record's text, chat or tokens, by a known layout or by the name of a column."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jaxcomp.spelling import option

Fields = dict[str, Any]
TOKENS, MASK = "input_ids", "attention_mask"

_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ["gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"
)
_SPEAKERS = {"system", "developer", *_SHAREGPT_ROLES, *_SHAREGPT_ROLES.values()}
# A message can do without content if it has one of these.
_INSTEAD_OF_CONTENT = {"tool_calls", "reasoning", "reasoning_content", "thinking"}
# A table's cell holds a conversation as a string.
_CHAT_IN_A_STRING = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_TOKENS_IN_A_STRING = re.compile(r"\s*\[\s*(\d+\s*,\s*)*\d*\s*\]\s*")
_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]*( [\w.-]+){0,2}")
_WORD = re.compile(r"[^\W\d_]{2}")


class Chat(NamedTuple):
    """What a chat template reads. `plain` is the text for a model that has no template, if any."""

    messages: list[Fields]
    tools: list[Any] | None = None
    documents: list[Any] | None = None
    plain: str | None = None


Content = str | Chat | list[int]


def content(record: Any, column: str | None) -> Content:
    """Returns what a record holds, which is "" if it is empty."""
    if not isinstance(record, dict):
        if column is not None:
            raise ValueError(f"it has no fields, so leave out {option('column', column)}.")
        return _cell(record, {})
    fields = _lower(record)
    if column is not None:
        if column.lower() not in fields:
            raise ValueError(f"there is no column {column!r}. Choose from {names(record)}.")
        if column.lower() == TOKENS:
            return _input_ids(fields)
        return _cell(record.get(column, fields[column.lower()]), fields)
    if not (readers := _readers(fields)):
        raise ValueError(
            f"it has the fields {names(record)}, and no `text` or `messages`. "
            f"Name the one that holds the text with {option('column')}."
        )
    return next(filter(None, (read(fields) for read in readers)), "")


def is_known(record: Any) -> bool:
    """Whether a record can be read without naming a column."""
    return not isinstance(record, dict) or bool(_readers(_lower(record)))


def opens_chat(value: Any) -> bool:
    """Whether a value is a message from a usual speaker, rather than a row with such fields."""
    return isinstance(value, dict) and any(
        said in value and str(value.get(speaker)).lower() in _SPEAKERS
        for speaker, said in (("role", "content"), ("from", "value"))
    )


def are_tokens(value: Any) -> bool:
    """Whether a value is a list that starts with a number, and so is meant as token ids."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def only_column(records: Sequence[Any]) -> str | None:
    """The column that holds words, if all others hold numbers and dates and all have names."""
    if any(map(is_known, records)):
        return None
    pairs = [pair for record in records for pair in record.items()]
    wordy = {
        name
        for name, value in pairs
        if isinstance(value, list | dict) or (isinstance(value, str) and _WORD.search(value))
    }
    # Otherwise the first row of a table may be data. pandas leaves its index without a name.
    named = all(not name or _COLUMN_NAME.fullmatch(name) for name, _ in pairs)
    return wordy.pop() if named and len(wordy) == 1 else None


def _lower(record: Fields) -> Fields:
    return {name.lower(): value for name, value in record.items()} | record


def names(record: Iterable[object]) -> list[str]:
    """A record's fields, shortened for a message."""
    return [name if len(name) <= 40 else name[:40] + "..." for name in map(str, record)][:40]


def _readers(fields: Fields) -> list[Callable[[Fields], Content]]:
    return [read for marks, read in _LAYOUTS.items() if fields.keys() >= {*marks}]


def _cell(value: Any, fields: Fields) -> Content:
    if are_tokens(value):
        return _tokens(value, fields.get(MASK))
    if isinstance(value, list) or (isinstance(value, str) and _CHAT_IN_A_STRING.match(value)):
        return _chat(_objects(value, "a conversation"), fields)
    return _text(value, "the text")


def _input_ids(fields: Fields) -> Content:
    """A table's cell holds a list as a string."""
    ids, mask = (
        json.loads(cell) if isinstance(cell, str) and _TOKENS_IN_A_STRING.fullmatch(cell) else cell
        for cell in (fields[TOKENS], fields.get(MASK))
    )
    return _tokens(ids, mask) if ids else ""


def _tokens(ids: Any, mask: Any) -> list[int]:
    """Returns the ids that are not padding."""
    if not isinstance(ids, list):
        raise ValueError(f"token ids must be a list, and have the type {type(ids).__name__}.")
    if wrong := [each for each in ids if type(each) is not int]:
        raise ValueError(f"token ids must be integers, and one is {wrong[0]!r:.40}.")
    if mask is None:
        return ids
    if not (isinstance(mask, list) and len(mask) == len(ids) and all(m in (0, 1) for m in mask)):
        raise ValueError(f"`{MASK}` must hold a 0 or a 1 for each of the {len(ids)} token ids.")
    return [token for token, real in zip(ids, mask, strict=True) if real]


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str | None):
        raise ValueError(f"{name} must be a string, and has the type {type(value).__name__}.")
    return value if value and value.strip() else ""


def _objects(value: Any, name: str) -> list[Any] | None:
    """Returns a list of objects, which may be written as JSON in a string."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise ValueError(f"{name} is a string that is not JSON.") from None
    if value is None or (isinstance(value, list) and all(isinstance(v, dict) for v in value)):
        return value
    raise ValueError(f"{name} must be a list of objects.")


def _chat(turns: list[Any] | None, fields: Fields) -> str | Chat:
    if not turns:
        return ""
    messages = [*map(_message, turns)]
    if messages[0]["role"] != "system" and (system := _text(fields.get("system"), "`system`")):
        messages.insert(0, {"role": "system", "content": system})
    tools, documents = (_objects(fields.get(key), f"`{key}`") for key in ("tools", "documents"))
    return Chat(messages, tools, documents)


def _message(given: Fields) -> Fields:
    """Returns a message as chat templates expect it: its content one string, and nothing null."""
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and message.keys() >= {"from", "value"}:
        speaker, said = str(message.pop("from")).lower(), message.pop("value")
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": said} | message
    text = message.get("content", "" if message.keys() & _INSTEAD_OF_CONTENT else None)
    if isinstance(text, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in text]
        text = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if "role" not in message or not isinstance(text, str):
        raise ValueError(
            "each message needs `role` and `content`, or `from` and `value`, and the content must "
            "be text."
        )
    return message | {"content": text}


def _conversation(name: str) -> Callable[[Fields], str | Chat]:
    return lambda fields: _chat(_objects(fields[name], f"`{name}`"), fields)


def _alpaca(fields: Fields) -> str | Chat:
    def joined(*parts: str) -> str:
        return "\n\n".join(filter(None, (_text(fields.get(name), f"`{name}`") for name in parts)))

    history = fields.get("history") or []
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise ValueError("`history` must be a list of [question, answer] pairs.")
    last = joined("instruction", "input", "context"), joined("output") or joined("response")
    turns = [
        {"role": role, "content": text}
        for pair in (*history, last)
        for role, text in zip(("user", "assistant"), pair, strict=True)
        if text
    ]
    if isinstance(chat := _chat(turns, fields), str):
        return chat
    return chat._replace(plain="\n\n".join(message["content"] for message in chat.messages))


# The fields that mark each layout. A record takes the first layout in which it is not empty.
_LAYOUTS: dict[tuple[str, ...], Callable[[Fields], Content]] = {
    ("messages",): _conversation("messages"),
    ("text",): lambda fields: _text(fields["text"], "`text`"),
    ("conversations",): _conversation("conversations"),
    ("conversation",): _conversation("conversation"),
    ("instruction", "output"): _alpaca,
    ("instruction", "response"): _alpaca,
    (TOKENS,): _input_ids,
}
COLUMNS = frozenset(name for marks in _LAYOUTS for name in marks)
