"""Puts sequences of any lengths into batches of a few shapes."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# How many tokens a device takes at a time, unless the caller knows better.
TOKENS = 1024
_SHORTEST = 64


class Tokens(NamedTuple):
    """[rows, positions] ids, padded on the right, and a mask that is false on the padding."""

    ids: np.ndarray
    mask: np.ndarray


def rows_per_device(sequences: int, width: int, devices: int, tokens: int = TOKENS) -> int:
    """How many of these sequences one device takes at a time."""
    return max(min(tokens // width, -(-sequences // devices)), 1)


def batches(
    sequences: Sequence[Sequence[int]], length: int, devices: int = 1, tokens: int = TOKENS
) -> list[Tokens]:
    """Each sequence is padded to the next power of two, or to `length`."""
    buckets = collections.defaultdict(list)
    for sequence in sequences:
        buckets[min(max(1 << (len(sequence) - 1).bit_length(), _SHORTEST), length)].append(sequence)
    result = []
    for width, members in buckets.items():
        rows = devices * rows_per_device(len(members), width, devices, tokens)
        for start in range(0, len(members), rows):
            batch = Tokens(np.zeros((rows, width), np.int32), np.zeros((rows, width), bool))
            for row, sequence in enumerate(members[start : start + rows]):
                batch.ids[row, : len(sequence)], batch.mask[row, : len(sequence)] = sequence, True
            result.append(batch)
    return result


def openings(sequences: Sequence[Sequence[int]], most: int) -> list[list[int]]:
    """The first distinct tokens of some sequences, each as a sequence of its own."""
    return [[token] for token in dict.fromkeys(itertools.chain(*sequences))][:most]


def spread(batches: Sequence[Tokens], share: float) -> set[int]:
    """Picks evenly spaced batches that hold at least this share of the real tokens."""
    picked, owed = set(), 0.0
    for number, batch in enumerate(batches):
        tokens = int(batch.mask.sum())
        if (owed := owed + share * tokens) > 0.5:
            picked.add(number)
            owed -= tokens
    return picked
