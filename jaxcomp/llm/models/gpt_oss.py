"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcomp.llm.models.architecture import Architecture
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import FULL, SLIDING, Config
from jaxcomp.llm.models.experts import Experts, Router
from jaxcomp.llm.models.llama import pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP


@dataclasses.dataclass(frozen=True)
class _ClampedMLP(GatedMLP):
    slope: float = 1
    limit: float = 1

    def gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.slope * gate) * (up.clip(-self.limit, self.limit) + 1)


def _block(config: Config, index: int) -> Block:
    bias, window = config.flag("attention_bias"), config.window_of(config.layer_type(index, 2))
    attention = Attention.read(config, window=window, bias=bias, output_bias=bias)
    slope, limit = config.number("swiglu_alpha"), config.number("swiglu_limit")
    one = _ClampedMLP.read(config, "mlp.experts", bias=True)
    router = Router.read(config, "mlp.router", config.experts("num_local_experts"), bias=True)
    experts = Experts.of(router, dataclasses.replace(one, slope=slope, limit=limit))
    fused = experts.fused[0]._replace(transposed=True, interleaved=True)
    return pre_norm_block(
        config,
        dataclasses.replace(attention, sinks="self_attn.sinks"),
        dataclasses.replace(experts, fused=(fused,), is_fused=True),
    )


GPT_OSS = Architecture(
    model_type="gpt_oss",
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts": None,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    block=_block,
    layer_types=(FULL, SLIDING),
    resizable=("experts", "blocks"),
)
