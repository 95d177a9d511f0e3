"""Chooses the sequences to calibrate on, from a file or from the model itself."""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxcomp.llm.data import texts
from jaxcomp.llm.data.repeats import SHARE, Seen
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint, cast
from jaxcomp.llm.models import generation
from jaxcomp.llm.models.dtypes import working_dtype
from jaxcomp.llm.progress import LOG, Track

HELD_OUT = 4
# How many of a file's further sequences are searched for new text to hold out.
_CANDIDATES = 1024
# The most sequences in one batch of the model's own text.
_WIDEST = 64


class Calibration(NamedTuple):
    """Token sequences. `check` is for the report, and is `held_out` unless no new text was left."""

    sequences: list[list[int]]
    check: list[list[int]]
    held_out: bool


def from_file(
    path: Path,
    tokenizer: Tokenizer,
    samples: int,
    length: int,
    column: str | None = None,
    skip_repeats: bool = True,
) -> Calibration:
    """Takes a file's first sequences, and holds out the next that are new.

    Progress that 0.1.0 saved holds the activations of the very next, so it needs no `skip_repeats`.
    """
    found = texts.sequences(path, tokenizer, samples + HELD_OUT, length, column)
    with contextlib.closing(found):
        chosen = list(itertools.islice(found, samples))
        texts.require(path, len(chosen), samples, length, "--samples")
        if not skip_repeats and (check := list(itertools.islice(found, HELD_OUT))):
            return Calibration(chosen, check, True)
        data = _with_check(chosen, itertools.islice(found, _CANDIDATES), str(path))
    texts.require(path, len(data.check), 1, length, "--samples")
    if (tokens := sum(map(len, chosen))) < samples * length // 4:
        LOG.warning(
            "The first %s records of %s have only %s tokens, of a possible %s. For a better model, "
            "use longer records or more --samples.",
            *(samples, path, tokens, samples * length),
        )
    return data


def from_model(
    checkpoint: Checkpoint,
    first: int,
    samples: int,
    length: int,
    rows: int,
    seed: int,
    track: Track,
) -> Calibration:
    """Samples text at temperature 1 (arXiv 2410.17170). Each sequence starts from token `first`.

    There is memory for the caches of `rows` sequences, which changes the time and not the text.
    """
    config, count, dtype = checkpoint.config, samples + HELD_OUT, working_dtype(checkpoint.dtype)
    batches = -(-count // _WIDEST)
    width = -(-count // batches)
    if rows < width:  # One block at a time then has a cache for the whole batch.
        rows = max(rows - -(-width // config.depth), 1)
    parts = -(-width // rows)
    rows = -(-width // parts)
    # The last part overlaps the one before it, so that all have one shape.
    starts = [min(part * rows, width - rows) for part in range(parts)]
    passes = list(itertools.product(range(batches), starts))

    layers = [cast(checkpoint.block(number), dtype) for number in range(config.depth)]
    params = cast(checkpoint.ends(), dtype) | {"layers": layers}
    prompts = np.full((width, 1), first, np.int32)
    written = np.full((batches, width, length), first, np.int32)
    for step in track("Writing calibration text", len(passes) * (length - 1)):
        turn, position = divmod(step, length - 1)
        batch, start = passes[turn]
        if position == 0:
            key, part = jax.random.fold_in(jax.random.key(seed), batch), range(start, start + rows)
            tokens = generation.continuation(config, params, prompts, length - 1, 1.0, key, part)
        written[batch, part, position + 1] = next(tokens)
    sequences = written.reshape(-1, length).tolist()
    return _with_check(sequences[:samples], sequences[samples:], "The model's own text")


def _with_check(chosen: list[list[int]], others: Iterable[list[int]], name: str) -> Calibration:
    """Holds out the first of `others` that repeat neither a chosen sequence nor each other."""
    seen, check = Seen(chosen), list[list[int]]()
    for sequence in others:
        if seen.repeated(sequence).mean() < SHARE:
            seen.add(sequence)
            check.append(sequence)
        if len(check) == HELD_OUT:
            break
    if chosen and not check:
        LOG.warning("%s has nothing to hold out, so KL is measured on calibration text.", name)
    return Calibration(chosen, check or chosen[:HELD_OUT], bool(check))
