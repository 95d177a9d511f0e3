"""Chooses the sequences to calibrate on, from a file or from the model itself."""

import os
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxcomp.llm import decoder, generation, texts
from jaxcomp.llm.checkpoint import Checkpoint, cast
from jaxcomp.llm.config import Config
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.llm.tokenizer import Tokenizer

HELD_OUT = 4
_MOST_ROWS = 64


class Calibration(NamedTuple):
    """Token sequences. `check` is for the report, and is `held_out` unless the file ran short."""

    sequences: list[list[int]]
    check: list[list[int]]
    held_out: bool


def default_amount(config: Config) -> tuple[int, int]:
    """The number of sequences, and their length."""
    samples, length = (32, 512) if jax.default_backend() == "cpu" else (512, 2048)
    return samples, min(length, config.context or length)


def from_file(path: Path, tokenizer: Tokenizer, samples: int, length: int) -> Calibration:
    found = texts.read(path, tokenizer, samples + HELD_OUT, length)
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


def _memory() -> int:
    """The bytes of one device."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def samples_that_fit(checkpoint: Checkpoint, lengths: list[int], streams: int, asked: bool) -> int:
    """How many of these sequences can wait at a block's widest layer, in half a device's memory.

    Fewer than all is an error if the user `asked` for that many, and otherwise a warning.
    """
    config, size = checkpoint.config, decoder.working_dtype(checkpoint.dtype).itemsize
    widest = max(inputs for _, inputs in config.projections().values())
    needs = np.cumsum(lengths) * streams * (config.hidden + widest) * size
    count = int(np.sum(needs <= _memory() // 2))
    if count < len(lengths):
        problem = (
            f"{len(lengths)} calibration sequences need {needs[-1] / 2**30:.1f} GiB, which is over "
            f"half of this device's {_memory() / 2**30:.1f} GiB."
        )
        if asked or not count:
            raise ValueError(f"{problem} Lower --length, or --samples to {max(count, 1)}.")
        LOG.warning("%s Using %s.", problem, count)
    return count


def rows_that_fit(checkpoint: Checkpoint, length: int) -> int:
    """How many sequences the model can write at once, in three quarters of a device's memory."""
    config, size = checkpoint.config, decoder.working_dtype(checkpoint.dtype).itemsize
    weights = size * sum(t.nbytes // t.dtype.itemsize for t in checkpoint.tensors.values())
    cache = size * 2 * config.depth * config.kv_heads * config.head_size * length
    return min(max(_memory() * 3 // 4 - weights, 0) // cache, _MOST_ROWS)


def from_model(
    checkpoint: Checkpoint, tokenizer: Tokenizer, samples: int, length: int, seed: int, track: Track
) -> Calibration:
    """Samples text at temperature 1, from the token that starts a document (arXiv 2410.17170)."""
    if not (most := rows_that_fit(checkpoint, length)):
        raise ValueError(
            f"{checkpoint.source.name} is too large to write its own calibration text on a device "
            f"of {_memory() / 2**30:.1f} GiB. Pass --calibration FILE."
        )
    if tokenizer.first is None:
        raise ValueError(
            f"{checkpoint.source.name} names no token that starts a text, so it cannot write its "
            "own calibration text. Pass --calibration FILE."
        )
    count, dtype = samples + HELD_OUT, decoder.working_dtype(checkpoint.dtype)
    rounds = -(-count // most)
    layers = [cast(checkpoint.block(number), dtype) for number in range(checkpoint.config.depth)]
    params = cast(checkpoint.ends(), dtype) | {"layers": layers}
    written = np.full((rounds, -(-count // rounds), length), tokenizer.first, np.int32)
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
