"""Phi-3 and Phi-4, which store as one layer those that read the same tensor."""

import jax
import jax.numpy as jnp

from jaxcomp.llm.models import rope
from jaxcomp.llm.models.architecture import ALWAYS_GENERIC, Architecture
from jaxcomp.llm.models.attention import Attention, Heads
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Dense, Flat, Params
from jaxcomp.llm.models.llama import LLAMA, pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.parts import Pass
from jaxcomp.llm.models.smoothing import Site, Source


class _FusedAttention(Attention):
    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        outputs = self.query.outputs + 2 * self.key.outputs
        return (Dense("self_attn.qkv_proj", outputs, self.query.inputs),), (self.output,)

    def project(self, params: Params, x: jax.Array, run: Pass) -> Heads:
        cuts = [self.query.outputs, self.query.outputs + self.key.outputs]
        q, k, v = jnp.split(run.through(self.readers()[0][0], params, x), cuts, -1)
        return q, k, v


class _GateUp(Dense):
    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        """The MLP's hidden layer is proportional to only the second half of the outputs."""
        return super().divided(flat, jnp.concat([jnp.ones_like(factors), factors]))


class _FusedMLP(GatedMLP):
    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return (_GateUp("mlp.gate_up_proj", 2 * self.width, self.up.inputs),), (self.down,)

    def hidden(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        return self.gated(*jnp.split(run.through(self.readers()[0][0], params, x), 2, -1))

    def sites(self, norm: Source) -> tuple[Site, ...]:
        first, last = self.readers()
        return Site(norm, first), Site(first[0], last)


def _block(config: Config, index: int) -> Block:
    given = rope.settings(config)
    if rope.kind_of(given) in ("su", "yarn"):  # Early configs have these names for LongRoPE.
        config = config.replace(rope_scaling={**given, "rope_type": "longrope"})
    attention = _FusedAttention.read(config, window=config.window(index))
    return pre_norm_block(config, attention, _FusedMLP.read(config))


PHI3 = Architecture(
    model_type="phi3",
    tokenizer=ALWAYS_GENERIC,
    defaults={
        **LLAMA.defaults,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1,
    },
    block=_block,
)
