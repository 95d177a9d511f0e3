"""Linear attention by the gated delta rule (Gated DeltaNet, arXiv 2412.06464)."""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models import mlp
from jaxcomp.llm.models.cache import Cursor, as_whole_batch
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Dense, Params, Shapes, lookup
from jaxcomp.llm.models.norms import RMSNorm
from jaxcomp.llm.models.parts import Mixer, Pass
from jaxcomp.llm.models.smoothing import Site, Source

_NAME = "linear_attn"
# Positions are solved together in chunks of this many, and the memory goes from chunk to chunk.
_CHUNK = 64
_einsum = functools.partial(jnp.einsum, precision="highest")


class State(NamedTuple):
    """All that is kept of earlier positions, in float32. In a cache, [blocks] comes first.

    Attributes:
      recent: [batch, taps - 1, channels], the last inputs of the convolution.
      memory: [batch, heads, key size, value size], the map from keys to values.
    """

    recent: jax.Array
    memory: jax.Array

    def read(self, at: Cursor, batch: int) -> "State":
        return State(*(as_whole_batch(x[at.block], at, batch) for x in self))

    def write(self, new: "State", at: Cursor) -> "State":
        own = (jax.lax.dynamic_slice_in_dim(x, at.row, self.memory.shape[1]) for x in new)
        return State(*(old.at[at.block].set(x) for old, x in zip(self, own, strict=True)))


@dataclasses.dataclass(frozen=True)
class LinearAttention(Mixer):
    """A `Mixer` whose cache does not grow with the text.

    Attributes:
      projection: makes the queries, keys and values, which then go through a short convolution.
      gate: makes what the result is gated by.
      rates: make each head's decay, and how strongly it writes. They are tiny, and stay float.
      norm: that of each head's result.
    """

    projection: Dense
    gate: Dense
    rates: tuple[Dense, Dense]
    output: Dense
    norm: RMSNorm
    key_heads: int
    key_size: int
    taps: int
    activation: str

    @classmethod
    def read(cls, config: Config) -> Self:
        keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        key_heads, heads, key_size, size = (config.count(f"linear_{key}") for key in keys)
        if heads % key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads.")
        hidden, channels = config.hidden, 2 * key_heads * key_size + heads * size
        decay, strength = (Dense(f"{_NAME}.in_proj_{name}", heads, hidden) for name in "ab")
        return cls(
            projection=Dense(f"{_NAME}.in_proj_qkv", channels, hidden),
            gate=Dense(f"{_NAME}.in_proj_z", heads * size, hidden),
            rates=(decay, strength),
            output=Dense(f"{_NAME}.out_proj", hidden, heads * size),
            norm=RMSNorm.read(config, f"{_NAME}.norm", size),
            key_heads=key_heads,
            key_size=key_size,
            taps=config.count("linear_conv_kernel_dim"),
            activation=mlp.activation_of(config),
        )

    @property
    def heads(self) -> int:
        return self.rates[0].outputs

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        own, (batch, length, _) = lookup(params, _NAME), x.shape
        channels, gate = (
            run.through(layer, params, x).astype(jnp.float32)
            for layer in (self.projection, self.gate)
        )
        decay, strength = (each(params, x, run.multiply).astype(jnp.float32) for each in self.rates)
        state = self._zeros(batch) if run.at is None else run.cache.read(run.at, batch)
        channels, taps = jnp.concat([state.recent, channels], axis=1), own["conv1d"]["weight"]
        shifted = [channels[:, i : i + length] * taps[:, 0, i] for i in range(self.taps)]
        mixed = mlp.ACTIVATIONS[self.activation](functools.reduce(jnp.add, shifted))
        q, k, v = jnp.split(mixed, self.key_heads * self.key_size * np.array([1, 2]), -1)
        decay = -jnp.exp(own["A_log"].astype(jnp.float32)) * jax.nn.softplus(decay + own["dt_bias"])
        y, memory = delta_rule(
            self._unit(q) * self.key_size**-0.5,
            self._unit(k),
            v.reshape(batch, length, self.heads, -1),
            decay,
            jax.nn.sigmoid(strength),
            state.memory,
        )
        if run.at is not None:
            run.cache = run.cache.write(State(channels[:, length:], memory), run.at)
        y = self.norm(params, y).reshape(gate.shape) * jax.nn.silu(gate)
        return run.through(self.output, params, run.unpadded(y.astype(x.dtype)))

    def _unit(self, x: jax.Array) -> jax.Array:
        """Returns a query or key of length 1 for each value head."""
        x = x.reshape(*x.shape[:2], self.key_heads, -1)
        x *= jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
        return x.repeat(self.heads // self.key_heads, 2)

    def _state_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.taps - 1, self.projection.outputs), (self.heads, self.key_size, self.norm.size)

    def _zeros(self, *lead: int) -> State:
        return State(*(jnp.zeros(lead + shape, jnp.float32) for shape in self._state_shapes()))

    def empty_cache(self, blocks: int, rows: int, positions: int, dtype: np.dtype) -> State:
        return self._zeros(blocks, rows)

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return (self.projection, self.gate), (self.output,)

    def floats(self) -> tuple[Dense, ...]:
        return self.rates

    def vectors(self) -> Shapes:
        by_head: Shapes = {f"{_NAME}.{name}": (self.heads,) for name in ("A_log", "dt_bias")}
        taps: Shapes = {f"{_NAME}.conv1d.weight": (self.projection.outputs, 1, self.taps)}
        return by_head | taps | self.norm.shapes()

    def sites(self, norm: Source) -> tuple[Site, ...]:
        return (Site(norm, self.readers()[0] + self.rates),)

    def splits(self, devices: int) -> bool:
        return self.key_heads % devices == 0

    def waiting_width(self) -> int:
        return self.output.outputs + max(self.output.outputs, self.output.inputs)

    def forward_bytes(self, length: int, itemsize: int, platform: str) -> int:
        """In float32: the channels before and after the convolution, and what the chunks read."""
        return 4 * (2 * self.projection.outputs + 4 * self.heads * (self.key_size + self.norm.size))

    def flops(self, length: int) -> int:
        key, value = self.key_size, self.norm.size
        return self.heads * (6 * key * value + _CHUNK * (4 * key + 3 * value))

    def cache_bytes(self, length: int) -> int:
        return 4 * sum(map(math.prod, self._state_shapes()))


def delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    decay: jax.Array,
    strength: jax.Array,
    memory: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns what each query reads from a memory, and that memory after the last position.

    At each position the memory M is multiplied by exp(decay), and then gains k uᵀ, where the update
    u is strength * (v - Mᵀk). Within a chunk the updates are one triangular system.

    Args:
      q: [batch, positions, heads, key size].
      k: the same.
      v: [batch, positions, heads, value size].
      decay: [batch, positions, heads], at most 0.
      strength: the same, from 0 to 1.
      memory: [batch, heads, key size, value size].
    """
    length = q.shape[1]
    size = min(_CHUNK, length)

    def chunks(x: jax.Array) -> jax.Array:
        """[chunks, batch, heads, positions, any]. The padding neither decays nor writes."""
        x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)])
        return x.reshape(len(x), -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    def step(memory: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, k, v, decay, strength = chunk
        total = decay.cumsum(-2)
        between = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), total - total.mT, -jnp.inf))
        updates = strength * (v - jnp.exp(total) * _einsum("bhik,bhkv->bhiv", k, memory))
        if size > 1:
            overlaps = strength * between * _einsum("bhik,bhjk->bhij", k, k)
            updates = jax.lax.linalg.triangular_solve(
                overlaps, updates, left_side=True, lower=True, unit_diagonal=True
            )
        y = jnp.exp(total) * _einsum("bhik,bhkv->bhiv", q, memory)
        y += _einsum("bhij,bhjv->bhiv", between * _einsum("bhik,bhjk->bhij", q, k), updates)
        last = total[..., -1:, :]
        written = _einsum("bhik,bhiv->bhkv", k * jnp.exp(last - total), updates)
        return jnp.exp(last) * memory + written, y

    parts = [*map(chunks, (q, k, v, decay[..., None], strength[..., None]))]
    memory, y = jax.lax.scan(step, memory, parts)
    return y.transpose(1, 0, 3, 2, 4).reshape(len(v), -1, *v.shape[2:])[:, :length], memory
