"""Puts a model together from the parts in its `Spec`.

Its parameters are "embed_tokens", a list of "layers", "norm" and, unless it is tied, "lm_head".
Within each, tensors have Hugging Face's names and layouts.
"""

import jax
import jax.numpy as jnp

from jaxcomp.graph.compressed import Compressed
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Multiply, Params, product
from jaxcomp.llm.models.spec import Spec

__all__ = ["Params", "embed", "logits", "logits_in_span", "model", "run_block"]


def model(spec: Spec, params: Params, tokens: jax.Array) -> jax.Array:
    """Returns float32 logits for [batch, positions] tokens. Pad on the right.

    It is all plain JAX, so that it can be pruned, differentiated and exported on any platform.
    """
    if tokens.ndim != 2:
        raise ValueError(f"The model takes [batch, positions] tokens, not {list(tokens.shape)}.")
    x = embed(params, tokens)
    for each, layer in zip(spec.blocks, params["layers"], strict=True):
        x = each(layer, x, kernels=False)
    return logits(spec, params, x)


def embed(params: Params, tokens: jax.Array) -> jax.Array:
    """Returns [*tokens.shape, hidden], in the dtype of the embedding."""
    return jnp.take(params["embed_tokens"]["weight"], tokens, axis=0)


@jax.jit(static_argnums=0)
def run_block(block: Block, params: Params, x: jax.Array) -> jax.Array:
    """Runs a block, whose weights may be float or packed, on [batch, positions, hidden]."""
    return Compressed(block)(params, x)


def logits(spec: Spec, params: Params, x: jax.Array, multiply: Multiply = product) -> jax.Array:
    """Maps the last block's [..., hidden] to float32 [..., vocabulary]."""
    return multiply(spec.norm(params, x), _head(params))


def logits_in_span(
    spec: Spec, params: Params, x: jax.Array, start: jax.Array, size: int
) -> jax.Array:
    """Maps [tokens, hidden] to [size, tokens], for the vocabulary from `start` on."""
    head = jax.lax.dynamic_slice_in_dim(_head(params), start, size)
    return product(head.astype(x.dtype), spec.norm(params, x))


def _head(params: Params) -> jax.Array:
    return params["lm_head" if "lm_head" in params else "embed_tokens"]["weight"]
