"""Tells whether a token sequence is mostly one that came before."""

import math
from collections.abc import Iterable, Sequence

# The share of a sequence that makes it a repeat.
SHARE = 0.8


class Seen:
    """Sequences laid end to end, with a character for each token, so that `in` finds a run."""

    def __init__(self, sequences: Iterable[Sequence[int]] = ()) -> None:
        self._text = "".join(map(_spelled, sequences))

    def add(self, sequence: Sequence[int]) -> None:
        self._text += _spelled(sequence)

    def repeats(self, sequence: Sequence[int], skip: int = 0) -> bool:
        """Whether its first four fifths, less `skip` tokens at the start, have been seen."""
        return _spelled(sequence[skip : math.ceil(SHARE * len(sequence))]) in self._text


def _spelled(sequence: Sequence[int]) -> str:
    return "".join(map(chr, sequence))
