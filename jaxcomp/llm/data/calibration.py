"""Chooses the sequences to calibrate on and to hold out, from a text or from the model itself.

The held-out sequences never depend on the recipe, so the reports of two recipes can be compared.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from jaxcomp.llm.data import own_text, texts
from jaxcomp.llm.data.repeats import SHARE, Seen
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models.generation import Sampler
from jaxcomp.llm.options import Text
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.spelling import option

_Row = TypeVar("_Row", bound=Any)
HELD_OUT = 4
# How many of a text's further sequences are searched for new ones to hold out.
_CANDIDATES = 1024
# Users' seeds are below this, so the held-out text has random numbers of its own.
_HELD_OUT_SEEDS = 2**31


class Calibration(NamedTuple):
    """Token sequences. `check` is for the report, and is `held_out` unless no new text was left."""

    sequences: list[list[int]]
    check: list[list[int]]
    held_out: bool


def from_text(
    text: Text,
    tokenizer: Tokenizer,
    samples: int,
    length: int,
    *,
    column: str | None = None,
    calibrates: bool = True,
    skip_repeats: bool = True,
) -> Calibration:
    """Takes a text's first `samples` sequences, and holds out the next that are new.

    A recipe that needs no data passes `calibrates=False`. It holds out the same sequences, but
    takes none, and so a text may be shorter. Progress that 0.1.0 saved holds the activations of
    the very next sequences, so it needs no `skip_repeats`.
    """
    found = texts.sequences(text, tokenizer, samples + HELD_OUT, length, column)
    with contextlib.closing(found):
        first = list(itertools.islice(found, samples))
        if calibrates:
            texts.require(text, len(first), samples, length, "samples")
        if skip_repeats:
            new = new_among(first, itertools.islice(found, _CANDIDATES))
        else:
            new = list(itertools.islice(found, HELD_OUT))
    check, name = new or first[:HELD_OUT], texts.name_of(text)
    texts.require(text, len(check), 1, length, "samples")
    if not calibrates:
        return Calibration([], check, True)
    if not new:
        LOG.warning("Nothing in %s is left to hold out, so KL is of calibration text.", name)
    if (tokens := sum(map(len, first))) < samples * length // 4:
        LOG.warning(
            f"The first {samples} records of {name} have only {tokens} tokens, of a possible "
            f"{samples * length}. For a better model, use longer records or raise "
            f"{option('samples')}."
        )
    return Calibration(first, check, bool(new))


def from_model(
    checkpoint: Checkpoint,
    first: int,
    samples: int,
    length: int,
    rows: int,
    seed: int,
    track: Track,
) -> Calibration:
    """Samples text at temperature 1 (arXiv 2410.17170). Each text starts from token `first`.

    The held-out text is written apart, so a recipe that has no `samples` gets the same.

    There is memory for the caches of `rows` sequences, which changes the time and not the text.
    """
    sampler = Sampler(checkpoint.config, checkpoint.lazy_params())

    def write(kind: str, count: int, seed: int) -> list[list[int]]:
        steps = functools.partial(track, f"Writing {kind} text")
        return own_text.write(sampler, first, count, length, rows, seed, steps)

    sequences = write("calibration", samples, seed) if samples else []
    check = write("held-out", HELD_OUT, seed + _HELD_OUT_SEEDS)
    if not (is_new := bool(new_among(sequences, check))):
        LOG.warning("The model repeats itself, so KL is of text like its calibration text.")
    return Calibration(sequences, check, is_new)


def new_among(chosen: Iterable[_Row], others: Iterable[_Row]) -> list[_Row]:
    """The first few of `others` that repeat neither a chosen sequence nor each other."""
    seen, new = Seen(chosen), list[_Row]()
    for sequence in others:
        if seen.repeated(sequence).mean() < SHARE:
            seen.add(sequence)
            new.append(sequence)
        if len(new) == HELD_OUT:
            break
    return new
