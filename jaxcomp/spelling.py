"""Names options in messages as the caller spells them: as keywords, or as the command's flags."""

import contextlib
import contextvars
import types
from collections.abc import Iterator, Mapping

_AS_FLAGS = contextvars.ContextVar("as_flags", default=False)
_NAMES = contextvars.ContextVar[Mapping[str, str]]("names", default=types.MappingProxyType({}))


def option(name: str, value: object = None) -> str:
    """Spells an option, with a value if one is given.

    `option("group_size", 64)` is `group_size=64` or `--group-size 64`, and `option("fast", True)`
    is `fast=True` or `--fast`.
    """
    name = _NAMES.get().get(name, name)
    if not _AS_FLAGS.get():
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        return flag if value else f"no {flag}"
    return flag if value is None else f"{flag} {value}"


@contextlib.contextmanager
def as_flags() -> Iterator[None]:
    """Within it, this thread's messages name the command's flags."""
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


@contextlib.contextmanager
def renamed(**names: str) -> Iterator[None]:
    """Within it, messages call these options what the caller's verb does."""
    token = _NAMES.set(names)
    try:
        yield
    finally:
        _NAMES.reset(token)
