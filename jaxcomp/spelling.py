"""Names options in messages as the caller spells them: as keywords, or as the command's flags."""

import contextlib
import contextvars
from collections.abc import Iterator

_AS_FLAGS = contextvars.ContextVar("as_flags", default=False)


def option(name: str, value: object = None) -> str:
    """Spells an option, with a value if one is given.

    `option("group_size", 64)` is `group_size=64` or `--group-size 64`, and `option("fast", True)`
    is `fast=True` or `--fast`.
    """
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
