"""Times functions in turn, so that a change in the machine's speed falls on all of them alike."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

Name = TypeVar("Name")


def interleaved(calls: Mapping[Name, Callable[[], object]], rounds: int) -> dict[Name, np.ndarray]:
    """Returns the seconds of each call in each round. A call must wait for its own result."""
    names, rng = list(calls), np.random.default_rng(0)
    seconds = {name: np.zeros(rounds + 2) for name in names}
    for round_ in range(rounds + 2):
        for name in (names[i] for i in rng.permutation(len(names))):
            start = time.perf_counter()
            calls[name]()
            seconds[name][round_] = time.perf_counter() - start
    return {name: times[2:] for name, times in seconds.items()}
