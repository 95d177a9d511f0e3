"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434)."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models import rope
from jaxcomp.llm.models.attention import mix
from jaxcomp.llm.models.cache import Cache
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Dense, Params, Shapes
from jaxcomp.llm.models.norms import RMSNorm
from jaxcomp.llm.models.parts import Mixer, Pass
from jaxcomp.llm.models.rope import Rope
from jaxcomp.llm.models.smoothing import Site, Source
from jaxcomp.llm.models.softmax import Softmax

# The latent norms do not follow rms_norm_eps.
_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class LatentAttention(Mixer):
    """Attention whose keys and values, and perhaps its queries, are expanded from short vectors.

    Only the last dimensions of a query or key turn with the position, and all heads share those of
    the key. The cache holds the expanded keys and values.

    Attributes:
      query: makes the queries or, if there is a `query_up`, their latent.
      latent: makes the latent of the keys and values, and then the shared dimensions.
      key_value_up: the norm of that latent, and the layer that expands it.
      sizes: those of a head's query or key, and of its value.
    """

    query: Dense
    query_up: tuple[RMSNorm, Dense] | None
    latent: Dense
    key_value_up: tuple[RMSNorm, Dense]
    output: Dense
    sizes: tuple[int, int]
    rope: Rope
    softmax: Softmax

    @classmethod
    def read(cls, config: Config) -> Self:
        hidden, heads = config.hidden, config.count("num_attention_heads")
        if config.count("num_key_value_heads", heads) != heads:
            raise ValueError("Latent attention needs num_key_value_heads = num_attention_heads.")
        keys = "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"
        still, turning, value, rank = map(config.count, keys)
        size, bias = still + turning, config.flag("attention_bias")

        def up(name: str, rank: int, outputs: int) -> tuple[RMSNorm, Dense]:
            norm = RMSNorm(f"self_attn.{name}_a_layernorm", rank, _EPSILON)
            return norm, Dense(f"self_attn.{name}_b_proj", outputs, rank)

        query, query_up = Dense("self_attn.q_proj", heads * size, hidden), None
        if config.raw["q_lora_rank"] is not None:
            query = Dense("self_attn.q_a_proj", config.count("q_lora_rank"), hidden, bias)
            query_up = up("q", query.outputs, heads * size)
        return cls(
            query=query,
            query_up=query_up,
            latent=Dense("self_attn.kv_a_proj_with_mqa", rank + turning, hidden, bias),
            key_value_up=up("kv", rank, heads * (still + value)),
            output=Dense("self_attn.o_proj", hidden, heads * value, bias),
            sizes=(size, value),
            rope=rope.parse(config, turning)._replace(interleaved=config.flag("rope_interleave")),
            softmax=Softmax(size**-0.5 * rope.sharpening(config) ** 2),
        )

    @property
    def heads(self) -> int:
        return self.output.inputs // self.sizes[1]

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        def expanded(up: tuple[RMSNorm, Dense] | None, y: jax.Array) -> jax.Array:
            if up is not None:
                y = run.through(up[1], params, run.unpadded(up[0](params, y)))
            return y.reshape(*x.shape[:2], self.heads, -1)

        q, latent = (run.through(layer, params, x) for layer in (self.query, self.latent))
        latent, shared = jnp.split(latent, [self.key_value_up[0].size], -1)
        still, positions = self.sizes[0] - shared.shape[-1], run.positions(x)
        q, turning = jnp.split(expanded(self.query_up, q), [still], -1)
        k, v = jnp.split(expanded(self.key_value_up, latent), [still], -1)
        q = jnp.concat([q, self.rope.rotate(turning, positions)], axis=-1)
        shared = self.rope.rotate(shared[:, :, None], positions).repeat(self.heads, 2)
        run.show_cached(k := jnp.concat([k, shared], axis=-1), v)
        mixed = mix(q, k, v, self.softmax, run)
        return run.through(self.output, params, run.unpadded(mixed))

    def _ups(self) -> list[tuple[RMSNorm, Dense]]:
        return [up for up in (self.query_up, self.key_value_up) if up is not None]

    def empty_cache(self, blocks: int, rows: int, positions: int, dtype: np.dtype) -> Cache:
        return Cache.empty(blocks, rows, positions, dtype, heads=self.heads, sizes=self.sizes)

    def with_cache_scales(self) -> Self:
        raise ValueError("its cache holds a latent vector, rather than keys and values")

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return (self.query, self.latent), *((layer,) for _, layer in self._ups()), (self.output,)

    def vectors(self) -> Shapes:
        return {name: shape for norm, _ in self._ups() for name, shape in norm.shapes().items()}

    def sites(self, norm: Source) -> tuple[Site, ...]:
        return Site(norm, self.readers()[0]), *(Site(own, (layer,)) for own, layer in self._ups())

    def splits(self, devices: int) -> bool:
        return self.heads % devices == 0

    def waiting_width(self) -> int:
        queries = self.heads * self.sizes[0] + self.latent.outputs
        return self.query.inputs + max(self.query.inputs, queries, self.output.inputs)

    def forward_bytes(self, length: int, itemsize: int, platform: str) -> int:
        return 4 * self.heads * (length + 2 * sum(self.sizes))

    def flops(self, length: int) -> int:
        return self.heads * sum(self.sizes) * (length + 1)

    def cache_bytes(self, length: int) -> int:
        return 2 * length * self.heads * sum(self.sizes)
