"""Mistral: Llama with a sliding window, and no biases."""

from jaxcomp.llm.models.architecture import Architecture
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.llama import LLAMA, pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP


def _block(config: Config, index: int) -> Block:
    attention = Attention.read(config, window=config.window(index))
    return pre_norm_block(config, attention, GatedMLP.read(config))


MISTRAL = Architecture(
    model_type="mistral",
    defaults={
        **LLAMA.defaults,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    block=_block,
    layer_types=("full_attention", "sliding_attention"),
)
