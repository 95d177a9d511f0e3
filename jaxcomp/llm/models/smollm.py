"""SmolLM3: Llama, but some blocks have no positions."""

import dataclasses

from jaxcomp.llm.models.architecture import Architecture
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import FULL, SLIDING, Config
from jaxcomp.llm.models.llama import LLAMA, pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP


def _block(config: Config, index: int) -> Block:
    turns = (index + 1) % config.count("no_rope_layer_interval")
    if config.raw.get("no_rope_layers") is not None:
        turns = config.of_layer("no_rope_layers", index)
    slides = config.flag("layer_types") or (config.flag("use_sliding_window") and not turns)
    bias, window = config.flag("attention_bias"), config.window(index) if slides else None
    attention = Attention.read(config, window=window, bias=bias, output_bias=bias)
    attention = attention if turns else dataclasses.replace(attention, rope=None)
    return pre_norm_block(config, attention, GatedMLP.read(config, bias=config.flag("mlp_bias")))


SMOLLM3 = Architecture(
    model_type="smollm3",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2_000_000,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "no_rope_layers": None,
    },
    block=_block,
    layer_types=(FULL, SLIDING),
)
