"""The text of a run, as rows of whole sequences: those to train on, and those held out."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcomp.llm.compression import Compression
from jaxcomp.llm.data import calibration, own_text, texts
from jaxcomp.llm.data.batching import Tokens
from jaxcomp.llm.data.calibration import HELD_OUT
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models.generation import Sampler
from jaxcomp.llm.options import Text
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.spelling import option

# Beyond this many passes over its rows, a student learns them and not the teacher.
_MOST_PASSES = 8
# The last rows that are read are searched for new ones to hold out.
_CANDIDATES = 4 * HELD_OUT


class Rows(NamedTuple):
    """int32 tokens. `is_new` is false if the held-out ones repeat the others."""

    training: list[np.ndarray]
    held_out: list[np.ndarray]
    is_new: bool


def _joined(sequences: Iterable[Sequence[int]], length: int) -> Iterator[np.ndarray]:
    """Neighbours share a row while they fit."""
    row: list[int] = []
    for sequence in sequences:
        if len(row) + len(sequence) > length:
            yield np.array(row, np.int32)
            row = []
        row += sequence
    if row:
        yield np.array(row, np.int32)


def _split(rows: list[np.ndarray], candidates: int) -> Rows:
    training, others = rows[:-candidates], rows[-candidates:]
    new = calibration.new_among(training, others)
    if not new:
        LOG.warning("The text repeats itself, so KL is of text like that which is trained on.")
    return Rows(training, new or others[:HELD_OUT], bool(new))


def from_text(run: Compression, text: Text, tokenizer: Tokenizer, column: str | None) -> Rows:
    """Reads only as much as the run can use, and refuses too little."""
    count, length = run.rows() + _CANDIDATES, run.job.length
    with contextlib.closing(texts.sequences(text, tokenizer, count, length, column)) as found:
        rows = [*itertools.islice(_joined(found, length), count)]
    candidates = min(max(len(rows) - run.rows(), HELD_OUT), _CANDIDATES)
    usable, share = max(len(rows) - candidates, 0), run.coreset or 1
    least = max(run.steps * run.batch / _MOST_PASSES, run.batch) / share
    if usable < (least := max(math.ceil(least), run.quantizing.samples or 1)):
        steps = int(usable * share) * _MOST_PASSES // run.batch
        works = steps >= 2 and usable * share >= max(run.batch, run.quantizing.samples or 1)
        fewer = f", or pass {option('steps', steps)}" if works else ""
        raise ValueError(
            f"{texts.name_of(text)} fills {len(rows)} rows of {length} tokens, and this run needs "
            f"{least + HELD_OUT}: it holds {HELD_OUT} out, and sees no row more than "
            f"{_MOST_PASSES} times. Give more text{fewer}, or leave out {option('data')} to let "
            "the model write it."
        )
    return _split(rows, candidates)


def from_model(
    run: Compression, checkpoint: Checkpoint, first: int, at_once: int, seed: int, track: Track
) -> Rows:
    """Has the float model write its text. There is memory for `at_once` sequences."""
    sampler, length = Sampler(checkpoint.config, checkpoint.lazy_params()), run.job.length
    steps = functools.partial(track, "Writing text")
    written = own_text.write(sampler, first, run.own_rows + HELD_OUT, length, at_once, seed, steps)
    return _split([*_joined(written, length)], HELD_OUT)


def batch(rows: Sequence[np.ndarray], count: int, length: int) -> Tokens:
    """Pads rows to [count, length]."""
    ids, mask = np.zeros((count, length), np.int32), np.zeros((count, length), bool)
    for place, row in enumerate(rows):
        ids[place, : len(row)], mask[place, : len(row)] = row, True
    return Tokens(ids, mask)


def at_step(chosen: np.ndarray, step: int, count: int, seed: int) -> np.ndarray:
    """Which of the chosen rows a step takes. Each pass has an order of its own."""
    turn, place = divmod(step, len(chosen) // count)
    return np.random.default_rng([seed, turn]).permutation(chosen)[place * count :][:count]
