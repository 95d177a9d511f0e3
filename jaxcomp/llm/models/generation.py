"""Continues token sequences, with a cache of keys and values."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.compressed import Compressed
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.decoder import Params
from jaxcomp.llm.models.dtypes import working_dtype
from jaxcomp.llm.models.spec import Config

Cache = Any
_STAGES, _LEAST_GROWTH = 4, 128


def continuation(
    config: Config,
    params: Params,
    prompts: np.ndarray,
    steps: int,
    temperature: float,
    key: jax.Array,
    rows: range | None = None,
) -> Iterator[np.ndarray]:
    """Yields the next token of each of [batch, positions] prompts, `steps` times.

    With `rows`, only those consecutive prompts have a cache, and only their tokens are yielded.
    They are the very tokens that the whole batch gives them, because each block still runs on the
    whole batch: products of another shape would round differently.
    """
    ends = {name: part for name, part in params.items() if name != "layers"}
    dtype = working_dtype(ends["embed_tokens"]["weight"].dtype)
    batch, length = prompts.shape
    rows = rows or range(batch)
    caches = [Cache.empty(config, len(rows), 0, dtype) for _ in config.windows]
    tokens, start, room = jnp.asarray(prompts), 0, 0
    for step in range(steps):
        if length + step > room:
            # Each step reads the whole cache, so it grows in a few stages.
            room = min(length + step + max(steps // _STAGES + 1, _LEAST_GROWTH), length + steps)
            for i, cache in enumerate(caches):
                caches[i] = _grown(cache, room)
        x = _embed(ends, tokens, dtype)
        # One block is compiled, not the whole depth.
        for i, (layer, window) in enumerate(zip(params["layers"], config.windows, strict=True)):
            if len(rows) == batch:
                x, caches[i] = _block(config, layer, x, window, caches[i], start)
            else:
                wide = _widened(caches[i], rows.start, batch)
                x, wide = _block(config, layer, x, window, wide, start)
                # Waiting keeps one wide cache in memory, and not one for each queued block.
                caches[i] = jax.block_until_ready(_narrowed(wide, rows.start, len(rows)))
                del wide
        start += tokens.shape[1]
        tokens = _pick(config, ends, x, temperature, key, start)
        yield np.asarray(tokens)[rows, 0]


@jax.jit(static_argnums=1)
def _grown(cache: Cache, positions: int) -> Cache:
    added = [(0, 0), (0, 0), (0, positions - cache.keys.shape[2]), (0, 0)]
    return Cache(*(jnp.pad(each, added) for each in cache))


@jax.jit(static_argnums=2)
def _widened(cache: Cache, first: int, batch: int) -> Cache:
    zeros = jnp.zeros((batch, *cache.keys.shape[1:]), cache.keys.dtype)
    return Cache(*(jax.lax.dynamic_update_slice_in_dim(zeros, each, first, 0) for each in cache))


@jax.jit(static_argnums=2)
def _narrowed(cache: Cache, first: int, rows: int) -> Cache:
    return Cache(*(jax.lax.dynamic_slice_in_dim(each, first, rows) for each in cache))


@jax.jit(static_argnums=2)
def _embed(ends: Params, tokens: jax.Array, dtype: Any) -> jax.Array:
    return decoder.embed(ends, tokens).astype(dtype)


@jax.jit(static_argnums=(0, 3), donate_argnums=4)
def _block(config: Config, params: Params, *inputs: Any) -> tuple[jax.Array, Cache]:
    return Compressed(functools.partial(decoder.cached_block, config))(params, *inputs)


@jax.jit(static_argnums=(0, 3))
def _pick(
    config: Config, ends: Params, x: jax.Array, temperature: float, key: jax.Array, position: int
) -> jax.Array:
    logits = decoder.logits(config, ends, x[:, -1])
    if not temperature:
        return logits.argmax(-1, keepdims=True).astype(jnp.int32)
    # One draw against the running total, where `categorical` would draw for every token.
    totals = jax.nn.softmax(logits / temperature).cumsum(-1)
    draws = jax.random.uniform(jax.random.fold_in(key, position), (len(x), 1)) * totals[:, -1:]
    return (totals[:, :-1] <= draws).sum(-1, jnp.int32, keepdims=True)


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    max_tokens: int = 128,
    temperature: float = 0,
    seed: int = 0,
    chat: bool = True,
) -> str:
    """Returns the model's answer to a prompt or, without a chat template, its continuation."""
    checkpoint = Checkpoint(model)
    tokenizer = Tokenizer(checkpoint)
    if chat and tokenizer.has_template:
        if tokenizer.start and prompt.startswith(tokenizer.start):
            raise ValueError(
                f"The prompt begins with the start token {tokenizer.start}. Pass --raw if it has "
                "been through the chat template, and otherwise leave the token out."
            )
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}], prompt=True)
    else:
        ids = tokenizer.encode(prompt, special_tokens=True)
    if not ids:
        raise ValueError("The prompt is empty.")
    settings = np.array([ids], np.int32), max_tokens, temperature, jax.random.key(seed)
    tokens = continuation(checkpoint.config, checkpoint.params(), *settings)
    answer = []
    for (token,) in tokens:
        if token in tokenizer.stops:
            break
        answer.append(int(token))
    # A token's text can depend on the one before it, as a leading space does.
    whole, start = tokenizer.decode(ids + answer), tokenizer.decode(ids)
    return whole[len(start) :] if whole.startswith(start) else tokenizer.decode(answer)
