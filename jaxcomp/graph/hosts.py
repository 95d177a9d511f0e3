"""Keeps the processes of a job in step. All of them must make the same calls."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def from_each_host(number: int) -> list[int]:
    """Waits for all hosts, and returns the number that each gave."""
    if jax.process_count() == 1:
        return [number]
    return multihost_utils.process_allgather(np.int32(number)).tolist()


def json_from_each_host(content: Any) -> list[Any]:
    """Waits for all hosts, and returns the JSON value that each gave."""
    if jax.process_count() == 1:
        return [content]
    text = json.dumps(content).encode()
    padded = np.frombuffer(text.ljust(max(from_each_host(len(text)))), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def as_on_first(content: Any) -> Any:
    """Waits for all hosts, and returns the value that the first gave."""
    return json_from_each_host(content)[0]


def is_spread(array: Any) -> bool:
    """Whether some of an array lies on other hosts only."""
    here = not isinstance(array, jax.Array) or array.is_fully_addressable
    return not (here or array.is_fully_replicated)


def whole(array: Any) -> np.ndarray:
    """Returns all of an array on every host."""
    if is_spread(array):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def gather(tree: Any) -> Any:
    """Returns all of each array in a tree on every host."""
    return jax.tree.map(whole, tree)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes a failure on one host a failure on all, which would otherwise wait for it."""
    try:
        yield
    except Exception:
        from_each_host(1)
        raise
    if 1 in (failed := from_each_host(0)):
        raise OSError(f"Host {failed.index(1)} stopped the job. Its message gives the cause.")
