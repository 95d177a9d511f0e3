"""Finds the functions inside a wrapper, so that a verb can tell when one hides a model."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator


def wrapped_by(function: Callable[..., object], depth: int = 3) -> Iterator[Callable[..., object]]:
    """Yields the functions that a jit, a partial or a lambda may call."""
    inner = [getattr(function, "__wrapped__", None)]
    if isinstance(function, functools.partial):
        inner += [function.func, *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                inner.append(cell.cell_contents)
        loads = (i for i in dis.get_instructions(function) if i.opname == "LOAD_GLOBAL")
        inner += [function.__globals__.get(name) for name in {load.argval for load in loads}]
    for candidate in inner:
        if callable(candidate):
            yield candidate
            if depth > 1:
                yield from wrapped_by(candidate, depth - 1)
