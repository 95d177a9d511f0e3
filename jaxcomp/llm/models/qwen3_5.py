"""Qwen3.5, dense or with experts: most blocks have linear attention, and the rest gate theirs."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcomp.llm.models import qwen
from jaxcomp.llm.models.architecture import Architecture, Names, TokenizerClass
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import FULL, Config
from jaxcomp.llm.models.dense import Dense, Params
from jaxcomp.llm.models.experts import Experts
from jaxcomp.llm.models.linear_attention import LinearAttention
from jaxcomp.llm.models.llama import pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.norms import OffsetNorm
from jaxcomp.llm.models.parts import FeedForward, Mixer, Pass


class _GatedAttention(Attention):
    """The first layer makes, after each head's query, the logits of a gate for its result."""

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        both, k, v = self.project(params, x, run)
        q, gate = jnp.split(both.reshape(*x.shape[:2], self.heads, -1), 2, -1)
        mixed = self.attend(params, q, k, v, run)
        gated = mixed * jax.nn.sigmoid(gate).reshape(mixed.shape)
        return run.through(self.output, params, run.unpadded(gated))


def _mixer(config: Config, index: int) -> Mixer:
    if config.layer_type(index, config.count("full_attention_interval")) != FULL:
        return LinearAttention.read(config)
    bias = config.flag("attention_bias")
    plain = _GatedAttention.read(config, bias=bias, output_bias=bias, head_norms=OffsetNorm)
    query = dataclasses.replace(plain.query, outputs=2 * plain.query.outputs)
    return dataclasses.replace(plain, query=query)


def _experts(config: Config) -> Experts:
    width = config.count("shared_expert_intermediate_size")
    return dataclasses.replace(
        qwen.experts(config, normalizes=True),
        shared=GatedMLP.read(config, "mlp.shared_expert", width),
        shared_gate=Dense("mlp.shared_expert_gate", 1, config.hidden),
    )


def _block(config: Config, index: int, mlp: FeedForward) -> Block:
    return pre_norm_block(config, _mixer(config, index), mlp, OffsetNorm)


QWEN3_5 = Architecture(
    model_type="qwen3_5_text",
    tokenizer=TokenizerClass("Qwen3_5Tokenizer"),
    defaults={
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    block=lambda config, index: _block(config, index, GatedMLP.read(config)),
    norm=OffsetNorm.read,
    layer_types=(FULL, "linear_attention"),
    names=Names(aliases=((r"^model\.language_model\.", "model."),)),
    only={**qwen.QWEN3.only, "attn_output_gate": True},
)
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    tokenizer=TokenizerClass("Qwen3_5Tokenizer", fixed=True),
    defaults={
        **QWEN3_5.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    block=lambda config, index: _block(config, index, _experts(config)),
    only={**QWEN3_5.only, "norm_topk_prob": True, "mlp_only_layers": []},
    resizable=("experts", "blocks"),
)
