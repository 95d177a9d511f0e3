"""Mistral, which is Llama with a sliding window and no biases, and Ministral 3 and Mixtral."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcomp.llm.models import rope
from jaxcomp.llm.models.architecture import ALWAYS_GENERIC, DENSE, SPARSE, Architecture, Names
from jaxcomp.llm.models.attention import Attention, Heads
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import FULL, SLIDING, Config
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.models.experts import Experts, Router
from jaxcomp.llm.models.llama import LLAMA, pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.parts import Pass


@dataclasses.dataclass(frozen=True)
class _SharpeningAttention(Attention):
    """Its queries grow with the log of the number of whole `period`s before them."""

    growth: float = 0
    period: int = 1

    def project(self, params: Params, x: jax.Array, run: Pass) -> Heads:
        q, k, v = super().project(params, x, run)
        factors = 1 + self.growth * jnp.log1p(run.positions(x) // self.period)
        return (q * factors[:, None]).astype(q.dtype), k, v


def _mistral(config: Config, index: int) -> Block:
    attention = Attention.read(config, window=config.window(index))
    return pre_norm_block(config, attention, GatedMLP.read(config))


def _ministral3(config: Config, index: int) -> Block:
    given = dict(rope.settings(config))
    growth = given.pop("llama_4_scaling_beta", None) or 0
    config = config.replace(rope_scaling=None, rope_parameters=given)
    period = Config(given).count("original_max_position_embeddings", None if growth else 1)
    attention = _SharpeningAttention.read(config, window=config.window(index))
    attention = dataclasses.replace(attention, growth=growth, period=period)
    return pre_norm_block(config, attention, GatedMLP.read(config))


def _mixtral(config: Config, index: int) -> Block:
    router = Router.read(config, "block_sparse_moe.gate", config.experts("num_local_experts"))
    one = GatedMLP.read(config, "block_sparse_moe.experts", layers=("w1", "w3", "w2"))
    return dataclasses.replace(_mistral(config, index), mlp=Experts.of(router, one))


MISTRAL = Architecture(
    model_type="mistral",
    tokenizer=ALWAYS_GENERIC,
    defaults={
        **LLAMA.defaults,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    block=_mistral,
    layer_types=(FULL, SLIDING),
    resizable=DENSE,
)
MINISTRAL = dataclasses.replace(MISTRAL, model_type="ministral")
MINISTRAL3 = Architecture(
    model_type="ministral3",
    tokenizer=ALWAYS_GENERIC,
    defaults={
        **MISTRAL.defaults,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1_000_000,
            "factor": 16,
            "original_max_position_embeddings": 16384,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    },
    block=_ministral3,
    resizable=DENSE,
)
MIXTRAL = Architecture(
    model_type="mixtral",
    tokenizer=ALWAYS_GENERIC,
    defaults={
        **MISTRAL.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts": None,
        "num_experts_per_tok": 2,
    },
    block=_mixtral,
    names=Names(aliases=((r"\.mlp\.", ".block_sparse_moe."),)),
    resizable=SPARSE,
)
