"""Has a model write its own calibration text (arXiv 2410.17170).

A step reads the whole model, however few tokens it makes. So the tokens of each sequence go to
several short texts, which are written side by side. Joined end to end, they would calibrate worse.
"""

import itertools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models.generation import Sampler

# The most sequences in one batch.
WIDEST = 64
# Texts are no longer than this, unless a batch would then have more than so many.
_PIECE, _MOST_TEXTS = 128, 256


def layout(count: int, length: int) -> tuple[int, int, int]:
    """Returns the number of batches, the sequences in each, and the texts in a sequence."""
    batches = -(-count // WIDEST)
    width = -(-count // batches)
    return batches, width, min(-(-length // _PIECE), _MOST_TEXTS // width)


def write(
    sampler: Sampler,
    first: int,
    count: int,
    length: int,
    rows: int,
    seed: int,
    track: Callable[[int], Iterable[int]],
) -> list[list[int]]:
    """Samples `count` times `length` tokens at temperature 1, as texts that start from `first`.

    There is memory for the caches of `rows` sequences, which changes the time and not the text.
    A cache takes two bytes a number, and the blocks' weights stay in their stored dtype.
    """
    batches, width, pieces = layout(count, length)
    parts, steps = -(-width // rows), -(-length // pieces) - 1
    rows = -(-width // parts)
    # The last part overlaps the one before it, so that all have one shape.
    starts = [min(part * rows, width - rows) for part in range(parts)]
    passes = list(itertools.product(range(batches), starts))

    # Reading the cache is much of a step's time, and sampling hides so small a rounding.
    dtype = sampler.dtype if sampler.dtype.itemsize == 2 else np.dtype(jnp.bfloat16)
    prompts = np.full((width * pieces, 1), first, np.int32)
    written = np.full((batches, width * pieces, steps + 1), first, np.int32)
    for step in track(len(passes) * steps):
        turn, position = divmod(step, steps)
        batch, start = passes[turn]
        if position == 0:
            key = jax.random.fold_in(jax.random.key(seed), batch)
            part = range(start * pieces, (start + rows) * pieces)
            tokens = sampler.continuation(prompts, steps, 1.0, key, rows=part, cache_dtype=dtype)
        written[batch, part, position + 1] = next(tokens)
    sequences = written.reshape(batches * width, -1)[:count, :length]
    cuts = range(0, length, steps + 1)
    return [sequence[cut : cut + steps + 1].tolist() for sequence in sequences for cut in cuts]
