"""Compares a model's predictions with the text, and with those of a reference model."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.data.batching import Tokens
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.decoder import Params
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.progress import Track
from jaxcomp.ptq import compiling

# Logits are made for this many tokens and this span of the vocabulary at a time, so they stay in
# a CPU's cache.
CHUNK, SPAN = 512, 2048
# The logit of a token that an earlier span has counted.
_COUNTED = -1e30
# The exponential of a larger mean loss overflows.
_LARGEST_LOSS = 700


class Hidden(NamedTuple):
    """A model's last hidden states, and what turns them into logits.

    Attributes:
      ends: the last norm and the head.
      states: [rows, positions, width] for each batch.
    """

    config: Spec
    ends: Params
    states: Sequence[jax.Array | np.ndarray]


class Scores(NamedTuple):
    """Means over the predicted tokens. All but the first two need a reference.

    Attributes:
      kl: KL(reference || model), in nats.
      kl_standard_error: from the spread between sequences, so None if there is only one.
      top1_agreement: the share of tokens at which both models find the same token likeliest.
    """

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None
    kl_standard_error: float | None = None
    top1_agreement: float | None = None


class _Span(NamedTuple):
    """What one span of the vocabulary adds to a softmax, for each token.

    Attributes:
      peak: [models, tokens], the greatest logit.
      total: the sum of the weights exp(logit - peak), in the same shape.
      target: the logit of the next token, if that lies in this span.
      gap: [tokens], the reference's logits less the model's, summed under the reference's weights.
      agrees: whether both have their peak at one place.
    """

    peak: jax.Array
    total: jax.Array
    target: jax.Array
    gap: jax.Array
    agrees: jax.Array


def run(checkpoint: Checkpoint, batches: Sequence[Tokens], track: Track) -> Hidden:
    """Runs a model in float32, reading one block at a time."""
    spec, ends = checkpoint.config, checkpoint.ends()
    numbers = track(f"Running {checkpoint.source.name}", spec.depth)
    return through(spec, ends, checkpoint.block, batches, numbers)


def through(
    spec: Spec,
    ends: Params,
    read: Callable[[int], Params],
    batches: Sequence[Tokens],
    numbers: Iterable[int],
) -> Hidden:
    """The same for the blocks that `read` gives."""
    states = [decoder.embed(spec, ends, jnp.asarray(batch.ids), jnp.float32) for batch in batches]
    for number in numbers:
        params = read(number)
        for i, x in enumerate(states):
            states[i] = decoder.run_block(spec.blocks[number], params, x).block_until_ready()
    return Hidden(spec, ends, states)


def score(batches: Sequence[Tokens], model: Hidden, reference: Hidden | None = None) -> Scores:
    """Scores each token but a sequence's first, given those before it."""
    models = [model] if reference is None else [model, reference]
    counts = np.concatenate([batch.mask[:, 1:].sum(1) for batch in batches])
    counts = counts[counts > 0]
    if not counts.size:
        raise ValueError("No sequence has a second token, so there is nothing to predict.")
    parts = [part for n, batch in enumerate(batches) for part in _measured(batch, models, n)]
    by_token = np.concatenate(parts, 1, dtype=np.float64)
    tokens, means = int(counts.sum()), by_token.mean(1).tolist()
    if not all(mean < _LARGEST_LOSS for mean in means):
        raise ValueError("The model's loss is not finite. Check its weights for NaN.")
    if reference is None:
        return Scores(tokens, math.exp(means[0]))
    loss, reference_loss, kl, agreement = means
    return Scores(
        tokens,
        perplexity=math.exp(loss),
        reference_perplexity=math.exp(reference_loss),
        kl=kl,
        kl_standard_error=_standard_error(by_token[2], counts),
        top1_agreement=agreement,
    )


def _standard_error(values: np.ndarray, counts: np.ndarray) -> float | None:
    """That of the mean of values which come in correlated runs, of the lengths in `counts`."""
    if len(counts) < 2:
        return None
    residuals = np.add.reduceat(values - values.mean(), np.cumsum(counts) - counts)
    return math.sqrt(len(counts) * residuals.var(ddof=1)) / len(values)


def _measured(batch: Tokens, models: Sequence[Hidden], number: int) -> list[np.ndarray]:
    """Returns the [measures, tokens] of each chunk of a batch's predicted tokens, row by row."""
    specs, ends = tuple(each.config for each in models), [each.ends for each in models]
    real = batch.mask[:, 1:]
    ids = batch.ids[:, 1:][real]
    states = [np.asarray(each.states[number])[:, :-1][real] for each in models]
    parts, size = [], min(CHUNK, batch.ids.size)
    for start in range(0, len(ids), size):
        rows = np.arange(start, start + size).clip(max=len(ids) - 1)
        part = _measures(specs, ends, [x[rows] for x in states], ids[rows])
        parts.append(np.asarray(part)[:, : len(ids) - start])
    return parts


@compiling.jit(static_argnums=0)
def _measures(
    specs: tuple[Spec, ...], ends: list[Params], states: list[jax.Array], targets: jax.Array
) -> jax.Array:
    """For each token: each model's loss and, with two models, their KL and whether they agree."""
    vocabulary = specs[0].vocabulary
    size = min(SPAN, vocabulary)

    def summed(start: jax.Array) -> _Span:
        first = jnp.minimum(start, vocabulary - size)  # The last span overlaps the one before.
        ids = first + jnp.arange(size)[:, None]
        models = zip(specs, ends, states, strict=True)
        logits = jnp.stack([decoder.logits_in_span(*model, first, size) for model in models])
        logits = jnp.where(ids >= start, logits, _COUNTED)
        peak = logits.max(1, keepdims=True)
        weights = jnp.exp(logits - peak)
        return _Span(
            peak=peak[:, 0],
            total=weights.sum(1),
            target=logits[:, (targets - first).clip(0, size - 1), jnp.arange(len(targets))],
            gap=(weights[-1] * (logits[-1] - logits[0])).sum(0),
            agrees=(logits == peak).all(0).any(0),
        )

    spans = jax.lax.map(summed, jnp.arange(0, vocabulary, size, dtype=jnp.int32))
    peak = spans.peak.max(0)
    shares = jnp.exp(spans.peak - peak)
    total = (shares * spans.total).sum(0)
    target = spans.target[targets // size, :, jnp.arange(len(targets))].T
    losses = jnp.log(total) + peak - target
    if len(specs) == 1:
        return losses
    gap = (shares[:, 1] * spans.gap).sum(0) / total[1]
    kl = gap - (peak[1] - peak[0]) - jnp.log(total[1] / total[0])
    return jnp.vstack([losses, kl, (spans.agrees & (spans.peak == peak).all(1)).any(0)])
