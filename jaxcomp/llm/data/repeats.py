"""Tells which tokens of a sequence repeat text that came before."""

from collections.abc import Iterable, Sequence

import numpy as np

# The share of its tokens that makes a sequence a repeat.
SHARE = 0.8
# So many tokens in a row rarely occur twice unless they were copied.
_RUN = 16
_WEIGHTS = np.random.default_rng(0).integers(2**64, size=_RUN, dtype=np.uint64)


class Seen:
    """The n-grams of some sequences, as sorted hashes: eight bytes for each token."""

    def __init__(self, sequences: Iterable[Sequence[int]] = ()) -> None:
        self._levels: list[np.ndarray] = []
        for sequence in sequences:
            self.add(sequence)

    def add(self, sequence: Sequence[int]) -> None:
        # Each level is over twice the next, so there are few, and a hash is rarely sorted again.
        level = _hashes(sequence)
        while self._levels and len(self._levels[-1]) <= 2 * len(level):
            level = np.concatenate([self._levels.pop(), level])
        level.sort()
        self._levels.append(level)

    def repeated(self, sequence: Sequence[int]) -> np.ndarray:
        """For each token, whether it lies in an n-gram that has been seen."""
        hashes = _hashes(sequence)
        found = np.zeros(len(hashes), bool)
        for level in self._levels:
            found |= level.take(level.searchsorted(hashes), mode="clip") == hashes
        return np.convolve(found, np.ones(_RUN, bool))[: len(sequence)]


def _hashes(sequence: Sequence[int]) -> np.ndarray:
    """A hash of each n-gram. A shorter sequence is padded to make one."""
    tokens = np.pad(np.array(sequence, np.uint64) + 1, (0, max(_RUN - len(sequence), 0)))
    return np.correlate(tokens, _WEIGHTS)
