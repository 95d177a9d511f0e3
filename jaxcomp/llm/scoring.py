"""Perplexity, and KL divergence from a reference model."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.compressed import Compressed
from jaxcomp.llm import malloc
from jaxcomp.llm.data import batching, texts
from jaxcomp.llm.data.batching import Tokens
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.decoder import Params
from jaxcomp.llm.models.spec import Config
from jaxcomp.llm.progress import Track, silently

WINDOWS = 32
# Logits are made for this many tokens at a time, since each has a whole vocabulary of them.
CHUNK = 128


class Hidden(NamedTuple):
    """What a model's last block gave for each batch, and what turns that into logits."""

    config: Config
    ends: Params
    states: Sequence[jax.Array]


class Scores(NamedTuple):
    """`kl` is the mean of KL(reference || model) over the predicted tokens, in nats."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None


def score(batches: Sequence[Tokens], model: Hidden, reference: Hidden | None = None) -> Scores:
    """Scores each token but a sequence's first, given those before it."""
    models = [model, reference] if reference else [model]
    configs, ends = tuple(each.config for each in models), [each.ends for each in models]
    totals, count = np.zeros(2 * len(models) - 1), 0
    for number, batch in enumerate(batches):
        real = batch.mask[:, 1:]
        arrays = [
            batch.ids[:, 1:][real],
            *(np.asarray(m.states[number])[:, :-1][real] for m in models),
        ]
        for start in range(0, real.sum(), CHUNK):
            rows = np.arange(start, start + CHUNK)
            targets, *states = (array.take(rows, 0, mode="clip") for array in arrays)
            totals += np.sum(
                np.array(_losses(configs, ends, states, targets)), 1, where=rows < real.sum()
            )
            malloc.trim()
        count += int(real.sum())
    if not count:
        raise ValueError("No sequence has a second token, so there is nothing to predict.")
    means = (totals / count).tolist()
    if not all(mean < 700 for mean in means):
        raise ValueError("The model's loss is not finite. Check its weights for NaN.")
    return Scores(count, *map(math.exp, means[:2]), *means[2:])


@jax.jit(static_argnums=0)
def _losses(
    configs: tuple[Config, ...], ends: list[Params], states: list[jax.Array], targets: jax.Array
) -> list[jax.Array]:
    logs = [jax.nn.log_softmax(x, 0) for x in map(decoder.logits_by_column, configs, ends, states)]
    losses = [-log[targets, jnp.arange(len(targets))] for log in logs]
    return losses + [(jnp.exp(other) * (other - logs[0])).sum(0) for other in logs[1:]]


@jax.jit(static_argnums=(0, 3))
def run_block(config: Config, params: Params, x: jax.Array, window: int | None) -> jax.Array:
    return Compressed(functools.partial(decoder.block, config))(params, x, window)


def _run(checkpoint: Checkpoint, batches: Sequence[Tokens], track: Track) -> Hidden:
    config, ends = checkpoint.config, checkpoint.ends()
    states = [decoder.embed(ends, jnp.asarray(batch.ids)).astype(jnp.float32) for batch in batches]
    for number in track(f"Running {checkpoint.source.name}", config.depth):
        params = checkpoint.block(number)
        for i, x in enumerate(states):
            states[i] = run_block(config, params, x, config.windows[number]).block_until_ready()
    return Hidden(config, ends, states)


def evaluate(
    model: str | os.PathLike[str],
    text: Path,
    reference: str | os.PathLike[str] | None = None,
    windows: int | None = None,
    length: int = 512,
    track: Track = silently,
    column: str | None = None,
) -> Scores:
    """Scores a model in float32, reading one block at a time."""
    checkpoints = [Checkpoint(name) for name in (model, reference) if name is not None]
    checkpoints[0].config.check_length(length)
    first, *others = (
        texts.read(text, Tokenizer(checkpoint), windows or WINDOWS, length, column)
        for checkpoint in checkpoints
    )
    texts.require(text, len(first), windows or 1, length, "--windows")
    if others not in ([], [first]) or len({each.config.vocabulary for each in checkpoints}) > 1:
        raise ValueError(
            f"{model} and {reference} have different tokens, so they cannot be compared."
        )
    for checkpoint in checkpoints:
        _ = checkpoint.tensors  # Finds a damaged reference before the work starts.
    batches = batching.batches(first, length)
    with jax.default_matmul_precision("highest"):
        return score(batches, *(_run(checkpoint, batches, track) for checkpoint in checkpoints))
