"""Chooses the sequences to calibrate on, from a file or from the model itself."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxcomp.llm import generation, texts
from jaxcomp.llm.checkpoint import Checkpoint, cast
from jaxcomp.llm.machine import working_dtype
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.llm.tokenizer import Tokenizer

HELD_OUT = 4


class Calibration(NamedTuple):
    """Token sequences. `check` is for the report, and is `held_out` unless the file ran short."""

    sequences: list[list[int]]
    check: list[list[int]]
    held_out: bool


def from_file(
    path: Path, tokenizer: Tokenizer, samples: int, length: int, column: str | None = None
) -> Calibration:
    found = texts.read(path, tokenizer, samples + HELD_OUT, length, column)
    texts.require(path, len(found), max(samples, 1), length, "--samples")
    if (tokens := sum(map(len, found[:samples]))) < samples * length // 4:
        LOG.warning(
            "The first %s records of %s have only %s tokens, of a possible %s. For a better model, "
            "use longer records or more --samples.",
            *(samples, path, tokens, samples * length),
        )
    if len(found) == samples:
        LOG.warning("%s has nothing to hold out, so KL is measured on calibration text.", path)
    return Calibration(found[:samples], found[samples:] or found[:HELD_OUT], len(found) > samples)


def from_model(
    checkpoint: Checkpoint,
    first: int,
    samples: int,
    length: int,
    rows: int,
    seed: int,
    track: Track,
) -> Calibration:
    """Samples text at temperature 1 (arXiv 2410.17170), up to `rows` sequences at a time.

    Each starts from the token `first`.
    """
    count, dtype = samples + HELD_OUT, working_dtype(checkpoint.dtype)
    rounds = -(-count // rows)
    layers = [cast(checkpoint.block(number), dtype) for number in range(checkpoint.config.depth)]
    params = cast(checkpoint.ends(), dtype) | {"layers": layers}
    written = np.full((rounds, -(-count // rounds), length), first, np.int32)
    for step in track("Writing calibration text", rounds * (length - 1)):
        turn, position = divmod(step, length - 1)
        if position == 0:
            key = jax.random.fold_in(jax.random.key(seed), turn)
            prompts = written[turn, :, :1].copy()
            tokens = generation.continuation(
                checkpoint.config, params, prompts, length - 1, 1.0, key
            )
        written[turn, :, position + 1] = next(tokens)
    sequences = written.reshape(-1, length).tolist()
    return Calibration(sequences[:samples], sequences[samples:count], True)
