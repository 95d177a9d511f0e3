"""Causal self-attention with rotary positions, grouped queries and perhaps a sliding window."""

import dataclasses
import functools
import itertools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models import flash, rope
from jaxcomp.llm.models.cache import Cache, Cursor
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import (
    Dense,
    Multiply,
    Params,
    Shapes,
    precision,
    product,
    unpadded,
    weight_first,
)
from jaxcomp.llm.models.norms import Norm, RMSNorm
from jaxcomp.llm.models.rope import Rope

# Queries go in a few runs, each of which skips the keys that lie wholly in its future.
_RUN, _MOST_RUNS = 128, 4


@dataclasses.dataclass(frozen=True)
class Attention:
    """Maps [batch, positions, hidden] to the same shape.

    Attributes:
      window: how many positions a token sees, its own included, or None for all.
      head_norms: those of each head's query and key, if it has any.
    """

    query: Dense
    key: Dense
    value: Dense
    output: Dense
    head_size: int
    rope: Rope
    window: int | None = None
    head_norms: tuple[Norm, Norm] | None = None

    @classmethod
    def read(
        cls,
        config: Config,
        *,
        window: int | None = None,
        bias: bool = False,
        output_bias: bool = False,
        head_norms: bool = False,
    ) -> Self:
        """`bias` is that of the queries, keys and values."""
        hidden, heads = config.hidden, config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        size = config.count("head_dim", hidden // heads)
        if heads % kv_heads or size % 2:
            raise ValueError(
                f"config.json has {heads} heads of size {size} on {kv_heads} key-value heads. The "
                "size must be even, and the heads must divide evenly."
            )
        q_norm, k_norm = (RMSNorm.read(config, f"self_attn.{name}_norm", size) for name in "qk")
        return cls(
            query=Dense("self_attn.q_proj", heads * size, hidden, bias),
            key=Dense("self_attn.k_proj", kv_heads * size, hidden, bias),
            value=Dense("self_attn.v_proj", kv_heads * size, hidden, bias),
            output=Dense("self_attn.o_proj", hidden, heads * size, output_bias),
            head_size=size,
            rope=rope.parse(config.raw, size),
            window=window,
            head_norms=(q_norm, k_norm) if head_norms else None,
        )

    @property
    def heads(self) -> int:
        return self.query.outputs // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.key.outputs // self.head_size

    def __call__(
        self, params: Params, x: jax.Array, mask: jax.Array | None, *, kernels: bool
    ) -> jax.Array:
        q, k, v = self._project(params, x, jnp.arange(x.shape[1]), product)
        if kernels and flash.can_run(q, k, self.window):
            mixed = flash.attend(q, k, v, self.window).reshape(*x.shape[:2], -1)
        else:
            mixed = attend(q, k, v, self.window)
        return self.output(params, unpadded(mixed, mask))

    def cached(
        self, params: Params, x: jax.Array, cache: Cache, at: Cursor
    ) -> tuple[jax.Array, Cache]:
        q, k, v = self._project(params, x, at.position + jnp.arange(x.shape[1]), weight_first)
        cache = cache.write(k, v, at)
        mixed = cache.attend(q, at, self.window).reshape(*x.shape[:2], -1)
        return self.output(params, mixed, weight_first), cache

    def empty_cache(self, blocks: int, rows: int, positions: int, dtype: np.dtype) -> Cache:
        heads, size = self.kv_heads, self.head_size
        return Cache.empty(
            blocks=blocks, rows=rows, heads=heads, size=size, positions=positions, dtype=dtype
        )

    def _project(
        self, params: Params, x: jax.Array, positions: jax.Array, multiply: Multiply
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns queries, keys and values, each [batch, positions, its heads, head size]."""
        q, k, v = (
            layer(params, x, multiply).reshape(*x.shape[:2], -1, self.head_size)
            for layer in (self.query, self.key, self.value)
        )
        if self.head_norms is not None:
            q, k = self.head_norms[0](params, q), self.head_norms[1](params, k)
        return self.rope.rotate(q, positions), self.rope.rotate(k, positions), v

    def shapes(self) -> Shapes:
        parts = *(self.head_norms or ()), self.query, self.key, self.value, self.output
        return {name: shape for part in parts for name, shape in part.shapes().items()}

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return (self.query, self.key, self.value), (self.output,)

    def splits(self, devices: int) -> bool:
        """Key-value heads are either split or replicated."""
        shared = self.kv_heads % devices == 0 or devices % self.kv_heads == 0
        return self.heads % devices == 0 and shared

    def waiting_width(self, streams: int) -> int:
        hidden = self.query.inputs
        return streams * (hidden + max(hidden, self.output.inputs))

    def forward_bytes(self, length: int, itemsize: int, platform: str) -> int:
        """The float32 scores or, where none are written, the queries, keys, values and result."""
        if flash.suits(platform, itemsize, self.head_size):
            return 4 * (2 * self.query.outputs + self.cache_width())
        return 4 * self.heads * length

    def flops(self, length: int) -> int:
        """Those of the scores and their weighted sum, for the average token."""
        return 4 * self.query.outputs * min((length + 1) // 2, self.window or length)

    def cache_width(self) -> int:
        return self.key.outputs + self.value.outputs


def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None) -> jax.Array:
    """Maps three [batch, positions, heads, head size] to [batch, positions, heads * head size]."""
    length, k, v = q.shape[1], k.swapaxes(1, 2), v.swapaxes(1, 2)
    runs, positions = min(max(length // _RUN, 1), _MOST_RUNS), jnp.arange(length)
    edges = itertools.pairwise(length * i // runs for i in range(runs + 1))
    parts = [_run(q[:, a:b], k[:, :, :b], v[:, :, :b], positions[a:b], window) for a, b in edges]
    return jnp.concat(parts, axis=1)


def _run(
    q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array, window: int | None
) -> jax.Array:
    """Keys and values have their heads before their positions. Neighbouring heads share them."""
    (batch, length, _, size), (_, kv_heads, keys, _) = q.shape, k.shape
    rows = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, size)
    einsum = functools.partial(
        jnp.einsum, precision=precision(q), preferred_element_type=jnp.float32
    )
    scores = einsum("bhqd,bhkd->bhqk", rows, k)
    distance = jnp.tile(positions, rows.shape[2] // length)[:, None] - jnp.arange(keys)
    visible = (distance >= 0) & (distance < (window or keys))
    scores = scores * size**-0.5 + jnp.where(visible, 0, -jnp.inf)
    # Softmax, with the division left until there are fewer numbers to divide.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = einsum("bhqk,bhkd->bhqd", weights.astype(q.dtype), v)
    mixed /= weights.sum(-1, keepdims=True)
    return (
        mixed.astype(q.dtype)
        .reshape(batch, -1, length, size)
        .swapaxes(1, 2)
        .reshape(batch, length, -1)
    )
