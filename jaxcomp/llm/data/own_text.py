"""Has a model write its own calibration text (arXiv 2410.17170)."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models.generation import Sampler
from jaxcomp.llm.progress import Track

# The most sequences in one batch.
_WIDEST = 64


def write(
    checkpoint: Checkpoint, first: int, count: int, length: int, rows: int, seed: int, track: Track
) -> list[list[int]]:
    """Samples `count` sequences of `length` tokens at temperature 1, each from the token `first`.

    There is memory for the caches of `rows` sequences, which changes the time and not the text.
    A cache takes two bytes a number, and the blocks' weights stay in their stored dtype.
    """
    batches = -(-count // _WIDEST)
    width = -(-count // batches)
    parts = -(-width // rows)
    rows = -(-width // parts)
    # The last part overlaps the one before it, so that all have one shape.
    starts = [min(part * rows, width - rows) for part in range(parts)]
    passes = list(itertools.product(range(batches), starts))

    sampler = Sampler(checkpoint.config, checkpoint.lazy_params())
    # Reading the cache is much of a step's time, and sampling hides so small a rounding.
    dtype = sampler.dtype if sampler.dtype.itemsize == 2 else np.dtype(jnp.bfloat16)
    prompts = np.full((width, 1), first, np.int32)
    written = np.full((batches, width, length), first, np.int32)
    for step in track("Writing calibration text", len(passes) * (length - 1)):
        turn, position = divmod(step, length - 1)
        batch, start = passes[turn]
        if position == 0:
            key, part = jax.random.fold_in(jax.random.key(seed), batch), range(start, start + rows)
            tokens = sampler.continuation(
                prompts, length - 1, 1.0, key, rows=part, cache_dtype=dtype
            )
        written[batch, part, position + 1] = next(tokens)
    return written.reshape(-1, length)[:count].tolist()
