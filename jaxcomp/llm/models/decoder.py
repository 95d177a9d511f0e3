"""The decoder of every supported family. Parameters have Hugging Face's names and layouts."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.llm.models.spec import Config

Params = dict[str, Any]

# Queries go in a few runs, each of which skips the keys that lie wholly in its future.
_RUN, _MOST_RUNS = 128, 4


class Cache(NamedTuple):
    """One block's keys and values, each [batch, key-value heads, positions, head size]."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, config: Config, batch: int, positions: int, dtype: Any) -> "Cache":
        shape = batch, config.kv_heads, positions, config.head_size
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def model(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """Returns float32 logits for [batch, positions] tokens. Pad on the right."""
    if tokens.ndim != 2:
        raise ValueError(f"The model takes [batch, positions] tokens, not {list(tokens.shape)}.")
    x = embed(params, tokens)
    for layer, window in zip(params["layers"], config.windows, strict=True):
        x = block(config, layer, x, window)
    return logits(config, params, x)


def embed(params: Params, tokens: jax.Array) -> jax.Array:
    return jnp.take(params["embed_tokens"]["weight"], tokens, axis=0)


def logits(config: Config, params: Params, x: jax.Array) -> jax.Array:
    return _product(_head(params), _norm(config, params["norm"], x))


def logits_by_column(config: Config, params: Params, x: jax.Array) -> jax.Array:
    """Returns [vocabulary, tokens]. The head goes first, as a CPU copies the second operand."""
    return _product(_norm(config, params["norm"], x), _head(params).astype(x.dtype))


def _head(params: Params) -> jax.Array:
    return params["lm_head" if "lm_head" in params else "embed_tokens"]["weight"]


def block(
    config: Config, params: Params, x: jax.Array, window: int | None, mask: jax.Array | None = None
) -> jax.Array:
    """Runs one block on [batch, positions, hidden], in the dtype of `x`.

    Where the [batch, positions] mask is false, every dense layer reads zeros, so padding adds
    nothing to its statistics.
    """
    return _block(config, params, x, window, mask, None, 0)[0]


def cached_block(
    config: Config, params: Params, x: jax.Array, window: int | None, cache: Cache, start: jax.Array
) -> tuple[jax.Array, Cache]:
    """Runs one block on the positions from `start` on. The cache holds the earlier ones."""
    return _block(config, params, x, window, None, cache, start)


def _block(
    config: Config,
    params: Params,
    x: jax.Array,
    window: int | None,
    mask: jax.Array | None,
    cache: Cache | None,
    start: Any,
) -> tuple[jax.Array, Cache]:
    def unpadded(h: jax.Array) -> jax.Array:
        return h if mask is None else jnp.where(mask[..., None], h, 0)

    attention, mlp, (batch, length, _) = params["self_attn"], params["mlp"], x.shape
    h = unpadded(_norm(config, params["input_layernorm"], x))
    q, k, v = (
        _dense(attention[f"{name}_proj"], h).reshape(batch, length, -1, config.head_size)
        for name in "qkv"
    )
    if config.qk_norm:
        q, k = _norm(config, attention["q_norm"], q), _norm(config, attention["k_norm"], k)
    positions = start + jnp.arange(length)
    q, k = _rotate(config, q, positions), _rotate(config, k, positions)
    seen = Cache(k.swapaxes(1, 2), v.swapaxes(1, 2))
    if cache is None:
        runs = min(max(length // _RUN, 1), _MOST_RUNS)
        edges = itertools.pairwise(length * i // runs for i in range(runs + 1))
        parts = [
            _attend(q[:, a:b], Cache(*(each[:, :, :b] for each in seen)), positions[a:b], window)
            for a, b in edges
        ]
        mixed = jnp.concat(parts, axis=1)
    else:
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=2)
        seen = jax.tree.map(write, cache, seen)
        mixed = _attend(q, seen, positions, window)
    x += _dense(attention["o_proj"], unpadded(mixed))

    h = unpadded(_norm(config, params["post_attention_layernorm"], x))
    gated = config.activate(_dense(mlp["gate_proj"], h)) * _dense(mlp["up_proj"], h)
    return x + _dense(mlp["down_proj"], unpadded(gated)), seen


def _product(weight: jax.Array, x: jax.Array) -> jax.Array:
    axes = (((x.ndim - 1,), (1,)), ((), ()))
    return jax.lax.dot_general(x, weight.astype(x.dtype), axes, _precision(x), jnp.float32)


def _precision(x: jax.Array) -> str | None:
    """Left to itself, a TPU multiplies float32 in bfloat16, and a GPU in TF32."""
    if x.dtype != jnp.float32:
        return None
    return jax.default_matmul_precision.value or "highest"


def _dense(params: Params, x: jax.Array) -> jax.Array:
    y = _product(params["weight"], x)
    return (y + params["bias"] if "bias" in params else y).astype(x.dtype)


def _norm(config: Config, params: Params, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config.epsilon)
    return (wide * params["weight"]).astype(x.dtype)


def _rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """RoPE, in which dimension i pairs with i + head_size / 2."""
    frequencies = config.rope.frequencies(positions)
    angles = positions[:, None, None].astype(jnp.float32) * frequencies
    waves = [config.rope.magnitude * wave(angles) for wave in (jnp.cos, jnp.sin)]
    # Without the barrier, XLA computes each sine again for every head of every sequence.
    cos, sin = jax.lax.optimization_barrier(waves)
    a, b = jnp.split(x, 2, -1)
    return jnp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _attend(q: jax.Array, seen: Cache, positions: jax.Array, window: int | None) -> jax.Array:
    """Returns [batch, queries, heads * head size]. Neighbouring heads share their keys."""
    (batch, length, _, size), (_, kv_heads, keys, _) = q.shape, seen.keys.shape
    rows = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, size)
    einsum = functools.partial(
        jnp.einsum, precision=_precision(q), preferred_element_type=jnp.float32
    )
    scores = einsum("bhqd,bhkd->bhqk", rows, seen.keys)
    distance = jnp.tile(positions, rows.shape[2] // length)[:, None] - jnp.arange(keys)
    visible = (distance >= 0) & (distance < (window or keys))
    scores = scores * size**-0.5 + jnp.where(visible, 0, -jnp.inf)
    # Softmax, with the division left until there are fewer numbers to divide.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = einsum("bhqk,bhkd->bhqd", weights.astype(q.dtype), seen.values)
    mixed /= weights.sum(-1, keepdims=True)
    return (
        mixed.astype(q.dtype)
        .reshape(batch, -1, length, size)
        .swapaxes(1, 2)
        .reshape(batch, length, -1)
    )
