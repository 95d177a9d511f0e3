"""Llama, and the many models that are published under its model type."""

from jaxcomp.llm.models.architecture import DENSE, Architecture
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.norms import RMSNorm
from jaxcomp.llm.models.parts import FeedForward, Mixer


def pre_norm_block(
    config: Config, attention: Mixer, mlp: FeedForward, norm: type[RMSNorm] = RMSNorm
) -> Block:
    """A block with Llama's norms."""
    return Block(
        attention_norm=norm.read(config, "input_layernorm"),
        attention=attention,
        mlp_norm=norm.read(config, "post_attention_layernorm"),
        mlp=mlp,
    )


def _block(config: Config, index: int) -> Block:
    bias = config.flag("attention_bias")
    attention = Attention.read(config, bias=bias, output_bias=bias)
    return pre_norm_block(config, attention, GatedMLP.read(config, bias=config.flag("mlp_bias")))


LLAMA = Architecture(
    model_type="llama",
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    },
    block=_block,
    resizable=DENSE,
    heads_divide_hidden=True,
)
