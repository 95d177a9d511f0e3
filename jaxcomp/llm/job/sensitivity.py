"""Estimates the KL divergence that rounding each layer would add, from gradients.

With labels drawn from the model's own predictions, the square of a weight's gradient estimates the
diagonal of the Fisher information, and independent errors add half their squares under it. GPTQ
leaves of each input's error only the share that later inputs cannot make up for.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Params, lookup
from jaxcomp.llm.models.parts import Pass
from jaxcomp.llm.models.spec import Spec
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.products import product
from jaxcomp.ptq import compiling, gptq, linalg

# That share is worked out within runs of this many inputs, which few tokens can determine.
_RUN = 512
# A format's relative error is measured on this many rows.
_ROWS = 64


class Sums(NamedTuple):
    """What the tokens so far say of one layer.

    Attributes:
      fisher: [inputs], the squared gradients of each column, weighted by their rows' mean square.
      hessians: [runs, run, run], the blocks on the diagonal of the Hessian of its inputs.
    """

    fisher: jax.Array
    hessians: jax.Array


def _hessians(x: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    count = -(-rows.shape[1] // _RUN)
    runs = jnp.pad(rows, [(0, 0), (0, -rows.shape[1] % count)]).reshape(len(rows), count, -1)
    return jnp.einsum("tri,trj->rij", runs, runs)


def _row_squares(weight: jax.Array) -> jax.Array:
    return jnp.square(weight.astype(jnp.float32)).mean(-1, keepdims=True)


@compiling.jit(static_argnums=0)
def through_block(
    block: Block, params: Params, x: jax.Array, mask: jax.Array, gradient: jax.Array
) -> tuple[jax.Array, dict[str, Sums]]:
    """Takes the gradient of a block's output to its input. Also returns each layer's `Sums`."""

    def forward(params: Params, x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        seen: dict[str, jax.Array] = {}
        return block.forward(params, x, Pass(mask, kernels=False, observe=seen.__setitem__)), seen

    _, backward, inputs = jax.vjp(forward, params, x, has_aux=True)
    gradients, gradient = backward(gradient)
    sums = {}
    for group in block.readers():
        hessians = _hessians(inputs[group[0]])
        for name in group:
            weight, own = (lookup(each, name)["weight"] for each in (params, gradients))
            fisher = jnp.square(own.astype(jnp.float32)) * _row_squares(weight)
            sums[name] = Sums(fisher.reshape(-1, weight.shape[-1]).sum(0), hessians)
    return gradient, sums


@compiling.jit(static_argnums=0)
def through_head(
    spec: Spec, head: Params, x: jax.Array, mask: jax.Array, key: jax.Array
) -> tuple[jax.Array, Sums]:
    """The same for the head, from the loss of labels that the model draws itself."""

    def loss(x: jax.Array, added: jax.Array) -> tuple[jax.Array, jax.Array]:
        seen = []

        def multiply(x: jax.Array, weight: jax.Array) -> jax.Array:
            seen.append(x)
            return product(x, weight) + added

        logs = jax.nn.log_softmax(decoder.logits(spec, head, x, multiply))
        totals = jnp.exp(jax.lax.stop_gradient(logs)).cumsum(-1)
        labels = (totals < jax.random.uniform(key, (*mask.shape, 1)) * totals[..., -1:]).sum(-1)
        return (jnp.take_along_axis(logs, labels[..., None], -1)[..., 0] * mask).sum(), seen[0]

    nothing = jnp.zeros((*mask.shape, spec.vocabulary), jnp.float32)
    (gradient, of_logits), read = jax.grad(loss, (0, 1), has_aux=True)(x, nothing)
    by_token = jnp.square(of_logits) @ _row_squares(head["lm_head"]["weight"])
    fisher = (by_token * jnp.square(read.astype(jnp.float32))).sum((0, 1))
    return gradient, Sums(fisher, _hessians(read * mask[..., None]))


@compiling.jit(static_argnums=0)
def through_embedding(spec: Spec, rows: Params, gradient: jax.Array) -> jax.Array:
    """Returns the embedding's `importance`, given its tables' rows for each token."""
    places = jnp.arange(gradient[..., 0].size).reshape(gradient.shape[:-1])
    _, backward = jax.vjp(lambda rows: decoder.embed(spec, rows, places, gradient.dtype), rows)
    weight, own = (each["embed_tokens"]["weight"] for each in (rows, *backward(gradient)))
    return (jnp.square(own.astype(jnp.float32)) * _row_squares(weight)).sum(0)


@compiling.jit(static_argnums=1)
def importance(sums: Sums, damping: float | None) -> jax.Array:
    """[inputs], twice the KL that each column adds over all tokens, for a relative error of 1.

    `damping` is GPTQ's, or None for rounding to nearest.
    """
    if damping is None:
        return sums.fisher
    diagonals = sums.hessians.diagonal(axis1=1, axis2=2)
    added = damping * diagonals.mean() + jnp.finfo(jnp.float32).tiny ** 0.5

    def shares(hessian: jax.Array) -> jax.Array:
        order = jnp.argsort(hessian.diagonal())  # GPTQ's, back to front.
        damped = hessian[order][:, order] + added * jnp.eye(len(order))
        left = linalg.cholesky(damped).diagonal() ** 2 / damped.diagonal()
        return jnp.nan_to_num(left, nan=1)[jnp.argsort(order)]

    return sums.fisher * jax.lax.map(shares, sums.hessians).ravel()[: len(sums.fisher)]


def effects(
    weight: np.ndarray, importance: jax.Array, tokens: int, formats: Iterable[Format]
) -> dict[Format, float]:
    """The KL that each format adds to a token, for an [..., outputs, inputs] weight."""
    rows = np.asarray(weight).reshape(-1, weight.shape[-1])
    sample = rows[np.linspace(0, len(rows) - 1, _ROWS).astype(int)]
    error = functools.partial(_error, sample=sample, importance=importance)
    return {format_: float(error(format_)) / (2 * tokens) for format_ in formats}


@compiling.jit(static_argnums=0)
def _error(format_: Format, sample: jax.Array, importance: jax.Array) -> jax.Array:
    weight = sample.astype(jnp.float32)
    relative = importance / jnp.maximum(importance.mean(), jnp.finfo(jnp.float32).tiny) + 0.01
    scales = format_.fit(weight, sample.dtype, relative)
    miss = weight - gptq.nearest_values(format_, weight, scales)
    squares = _row_squares(weight)
    return (jnp.where(squares > 0, jnp.square(miss) / squares, 0) * importance).sum(1).mean()
