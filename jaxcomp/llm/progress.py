"""How long jobs tell their caller where they are."""

import logging
from collections.abc import Callable, Iterable

LOG = logging.getLogger("jaxcomp")

# Given a description and a number of steps, it counts from 0 up to that number.
Track = Callable[[str, int], Iterable[int]]


def silently(description: str, steps: int) -> Iterable[int]:
    return range(steps)
