"""Checks arguments that count something, and counts the bytes of packed codes."""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Count = TypeVar("Count", int, jax.Array)


def whole_number(name: str, value: Any, least: int) -> int:
    """Takes any integer that is not being traced, such as NumPy's or one from a checkpoint."""
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise ValueError(f"{name} must be a fixed integer of at least {least}, not {value!r}.")


def row_bytes(length: Count, bits: Count, ceil: Callable[..., Count] = math.ceil) -> Count:
    """The bytes of one packed row of `length` codes, which fills whole 32-bit words.

    For arrays, pass a `ceil` that takes them.
    """
    return 4 * ceil(length * bits / 32)
