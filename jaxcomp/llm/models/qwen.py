"""Qwen2, which biases its queries, keys and values, and Qwen3, which normalizes each head."""

import dataclasses

from jaxcomp.llm.models.architecture import Architecture
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.llama import LLAMA, pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP


def _window(config: Config, index: int) -> int | None:
    if not config.flag("use_sliding_window"):
        return None
    return config.window(index, first=config.raw["max_window_layers"])


def _qwen2(config: Config, index: int) -> Block:
    attention = Attention.read(config, window=_window(config, index), bias=True)
    return pre_norm_block(config, attention, GatedMLP.read(config))


def _qwen3(config: Config, index: int) -> Block:
    bias, window = config.flag("attention_bias"), _window(config, index)
    attention = Attention.read(config, window=window, bias=bias, output_bias=bias, head_norms=True)
    return pre_norm_block(config, attention, GatedMLP.read(config))


QWEN2 = Architecture(
    model_type="qwen2",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    block=_qwen2,
    layer_types=("full_attention", "sliding_attention"),
)
QWEN3 = dataclasses.replace(
    QWEN2, model_type="qwen3", defaults={**QWEN2.defaults, "head_dim": 128}, block=_qwen3
)
