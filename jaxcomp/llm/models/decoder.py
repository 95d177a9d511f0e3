"""Puts a model together from the parts in its `Spec`.

Its parameters are "embed_tokens", a list of "layers", "norm" and, unless it is tied, "lm_head".
Within each, tensors have Hugging Face's names and layouts.
"""

import jax
from jax.typing import DTypeLike

from jaxcomp.graph.compressed import Compressed
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Multiply, Params
from jaxcomp.llm.models.spec import Spec
from jaxcomp.numerics.products import product
from jaxcomp.ptq import compiling

__all__ = ["Params", "embed", "logits", "logits_in_span", "model", "run_block"]


def model(spec: Spec, params: Params, tokens: jax.Array) -> jax.Array:
    """Returns float32 logits for [batch, positions] tokens. Pad on the right.

    It is all plain JAX, so that it can be pruned, differentiated and exported on any platform.
    """
    if tokens.ndim != 2:
        raise ValueError(f"The model takes [batch, positions] tokens, not {list(tokens.shape)}.")
    x = embed(spec, params, tokens)
    for each, layer in zip(spec.blocks, params["layers"], strict=True):
        x = each(layer, x, kernels=False)
    return logits(spec, params, x)


def embed(
    spec: Spec, params: Params, tokens: jax.Array, dtype: DTypeLike | None = None
) -> jax.Array:
    """Returns [*tokens.shape, width], by default in the dtype of the embedding."""
    return spec.start(params, tokens, dtype or params["embed_tokens"]["weight"].dtype)


@compiling.jit(static_argnums=0)
def run_block(block: Block, params: Params, x: jax.Array) -> jax.Array:
    """Runs a block, whose weights may be float or packed, on [batch, positions, width]."""
    return Compressed(block)(params, x)


def logits(spec: Spec, params: Params, x: jax.Array, multiply: Multiply = product) -> jax.Array:
    """Maps the last block's [..., width] to float32 [..., vocabulary]."""
    return spec.logits(multiply(_normed(spec, params, x), _head(params)))


def logits_in_span(
    spec: Spec, params: Params, x: jax.Array, start: jax.Array, size: int
) -> jax.Array:
    """Maps [tokens, width] to [size, tokens], for the vocabulary from `start` on."""
    head = jax.lax.dynamic_slice_in_dim(_head(params), start, size)
    return spec.logits(product(head.astype(x.dtype), _normed(spec, params, x)))


def _normed(spec: Spec, params: Params, x: jax.Array) -> jax.Array:
    return spec.norm(params, x if spec.width == spec.hidden else x[..., : spec.hidden])


def _head(params: Params) -> jax.Array:
    return params["lm_head" if "lm_head" in params else "embed_tokens"]["weight"]
