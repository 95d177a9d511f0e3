"""Causal self-attention with rotary positions, grouped queries and perhaps a sliding window."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models import flash, rope
from jaxcomp.llm.models.cache import Cache
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Dense, Params, Shapes, lookup
from jaxcomp.llm.models.norms import RMSNorm
from jaxcomp.llm.models.parts import CACHE_SCALES, Mixer, Pass
from jaxcomp.llm.models.rope import Rope
from jaxcomp.llm.models.softmax import Softmax, attend
from jaxcomp.numerics.input_rounding import straight_through
from pallas_kernels.grids import FP8

Heads = tuple[jax.Array, jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Attention(Mixer):
    """The usual `Mixer`. A subclass may make its queries, keys and values in another way.

    Attributes:
      rope: None in a block that has no positions.
      head_norms: those of the queries and of the keys, if any: of each head, or of all together.
      sinks: the name of a [heads] tensor of scores that take weight from every key, if any.
      rounds_cache: whether keys and values are rounded to float8, in steps of its `CACHE_SCALES`.
        A scale of 0 leaves them as they are.
    """

    query: Dense
    key: Dense
    value: Dense
    output: Dense
    head_size: int
    rope: Rope | None
    softmax: Softmax
    head_norms: tuple[RMSNorm, RMSNorm] | None = None
    sinks: str | None = None
    rounds_cache: bool = False

    @classmethod
    def read(
        cls,
        config: Config,
        *,
        window: int | None = None,
        scale: float | None = None,
        cap: float | None = None,
        bias: bool = False,
        output_bias: bool = False,
        head_norms: type[RMSNorm] | None = None,
    ) -> Self:
        """`bias` is that of the queries, keys and values. See `Softmax` for the first three."""
        hidden, heads = config.hidden, config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        size = config.count("head_dim", hidden // heads)
        if heads % kv_heads or size % 2:
            raise ValueError(
                f"config.json has {heads} heads of size {size} on {kv_heads} key-value heads. The "
                "size must be even, and the heads must divide evenly."
            )
        norms = None
        if head_norms is not None:
            q, k = (head_norms.read(config, f"self_attn.{name}_norm", size) for name in "qk")
            norms = q, k
        return cls(
            query=Dense("self_attn.q_proj", heads * size, hidden, bias),
            key=Dense("self_attn.k_proj", kv_heads * size, hidden, bias),
            value=Dense("self_attn.v_proj", kv_heads * size, hidden, bias),
            output=Dense("self_attn.o_proj", hidden, heads * size, output_bias),
            head_size=size,
            rope=rope.parse(config, size),
            softmax=Softmax(scale or size**-0.5, window, cap),
            head_norms=norms,
        )

    @property
    def heads(self) -> int:
        return self.output.inputs // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.key.outputs // self.head_size

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        mixed = self.attend(params, *self.project(params, x, run), run)
        return run.through(self.output, params, run.unpadded(mixed))

    def project(self, params: Params, x: jax.Array, run: Pass) -> Heads:
        """Returns the queries, keys and values, each [batch, positions, its heads * head size]."""
        q, k, v = (run.through(layer, params, x) for layer in (self.query, self.key, self.value))
        return q, k, v

    def attend(
        self, params: Params, q: jax.Array, k: jax.Array, v: jax.Array, run: Pass
    ) -> jax.Array:
        """Maps what `project` returns to the input of the last layer."""
        q_norm, k_norm = self.head_norms or (None, None)
        q, k = self.placed(params, q, q_norm, run), self.placed(params, k, k_norm, run)
        sinks = None if self.sinks is None else lookup(params, self.sinks)
        return mix(q, *self.stored(params, k, self.in_heads(v), run), self.softmax, run, sinks)

    def stored(
        self, params: Params, k: jax.Array, v: jax.Array, run: Pass
    ) -> tuple[jax.Array, jax.Array]:
        """The keys and values as a server's cache gives them back."""
        run.show_cached(k, v)
        if self.rounds_cache:
            k_scale, v_scale = (lookup(params, name) for name in CACHE_SCALES)
            return _rounded(k, k_scale), _rounded(v, v_scale)
        return k, v

    def with_cache_scales(self) -> Self:
        return dataclasses.replace(self, rounds_cache=True)

    def placed(self, params: Params, x: jax.Array, norm: RMSNorm | None, run: Pass) -> jax.Array:
        """Normalizes and turns queries or keys, and returns them as `in_heads` does."""
        if norm is not None:
            x = norm(params, x.reshape(*x.shape[:2], -1, norm.size))
        x = self.in_heads(x)
        return x if self.rope is None else self.rope.rotate(x, run.positions(x))

    def in_heads(self, x: jax.Array) -> jax.Array:
        """Returns [batch, positions, heads, head size]."""
        return x.reshape(*x.shape[:2], -1, self.head_size)

    def empty_cache(self, blocks: int, rows: int, positions: int, dtype: np.dtype) -> Cache:
        sizes = self.head_size, self.head_size
        return Cache.empty(blocks, rows, positions, dtype, heads=self.kv_heads, sizes=sizes)

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return (self.query, self.key, self.value), (self.output,)

    def vectors(self) -> Shapes:
        norms = {name: s for norm in self.head_norms or () for name, s in norm.shapes().items()}
        sinks: Shapes = {} if self.sinks is None else {self.sinks: (self.heads,)}
        return norms | sinks | dict.fromkeys(CACHE_SCALES if self.rounds_cache else (), (1,))

    def splits(self, devices: int) -> bool:
        """Key-value heads are either split or replicated."""
        shared = self.kv_heads % devices == 0 or devices % self.kv_heads == 0
        return self.heads % devices == 0 and shared

    def waiting_width(self) -> int:
        hidden = self.query.inputs
        return hidden + max(hidden, self.output.inputs)

    def forward_bytes(self, length: int, itemsize: int, platform: str) -> int:
        """The float32 scores or, where none are written, the queries, keys, values and result."""
        is_plain = self.softmax.cap is None and self.sinks is None
        if is_plain and flash.suits(platform, itemsize, self.head_size):
            return 8 * (self.output.inputs + self.key.outputs)
        return 4 * self.heads * length

    def flops(self, length: int) -> int:
        """Those of the scores and their weighted sum."""
        return 4 * self.output.inputs * min((length + 1) // 2, self.softmax.window or length)

    def cache_bytes(self, length: int) -> int:
        return 4 * length * self.key.outputs


def _rounded(x: jax.Array, scale: jax.Array) -> jax.Array:
    is_set = scale[0] > 0
    step = jnp.where(is_set, scale[0], 1).astype(jnp.float32)
    rounded = (FP8.nearest(x.astype(jnp.float32) / step) * step).astype(x.dtype)
    return straight_through(x, jnp.where(is_set, rounded, x))


def mix(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    softmax: Softmax,
    run: Pass,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """`softmax.attend`, through the cache or a fused kernel if the pass has one."""
    if run.at is not None:
        run.cache = run.cache.write(k, v, run.at)
        return run.cache.attend(q, run.at, softmax, sinks).reshape(*q.shape[:2], -1)
    is_plain = softmax.cap is None and sinks is None and k.shape == v.shape
    if run.kernels and is_plain and flash.can_run(q, k, softmax):
        return flash.attend(q, k, v, softmax).reshape(*q.shape[:2], -1)
    return attend(q, k, v, softmax, sinks)
