"""Gemma 2 and 3: each branch lies between two norms, whose weights are stored less one."""

import dataclasses

from jaxcomp.llm.models import rope
from jaxcomp.llm.models.architecture import Architecture, TokenizerClass
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import FULL, SLIDING, Config
from jaxcomp.llm.models.ends import Embedding, Logits
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.norms import OffsetNorm, RMSNorm, Sandwich


def sandwiches(config: Config, norm: type[RMSNorm]) -> tuple[Sandwich, Sandwich]:
    """Those around the attention, and around the MLP."""
    names = "input", "post_attention", "pre_feedforward", "post_feedforward"
    norms = [norm.read(config, f"{name}_layernorm") for name in names]
    return Sandwich(*norms[:2]), Sandwich(*norms[2:])


def _block(config: Config, kind: str, head_norms: type[RMSNorm] | None) -> Block:
    bias, (first, second) = config.flag("attention_bias"), sandwiches(config, OffsetNorm)
    attention = Attention.read(
        config,
        window=config.window_of(kind),
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        cap=config.optional("attn_logit_softcapping"),
        bias=bias,
        output_bias=bias,
        head_norms=head_norms,
    )
    return Block(first, attention, second, GatedMLP.read(config, key="hidden_activation"))


def _gemma3(config: Config, index: int) -> Block:
    kind = config.layer_type(index, config.count("sliding_window_pattern"))
    theta = config.number("rope_theta" if kind == FULL else "rope_local_base_freq")
    return _block(rope.of_layer_type(config, kind, theta), kind, OffsetNorm)


DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": None,
}
GEMMA2 = Architecture(
    model_type="gemma2",
    tokenizer=TokenizerClass("GemmaTokenizer"),
    defaults={
        **DEFAULTS,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "final_logit_softcapping": 30,
        "attn_logit_softcapping": 50,
    },
    block=lambda config, index: _block(config, config.layer_type(index, 2), None),
    embedding=lambda config: Embedding.read(config, config.hidden**0.5),
    norm=OffsetNorm.read,
    logits=lambda config: Logits(cap=config.optional("final_logit_softcapping")),
    layer_types=(FULL, SLIDING),
    needs_start=True,
    resizable=("mlp", "heads", "blocks"),
    heads_divide_hidden=True,
)
GEMMA3 = dataclasses.replace(
    GEMMA2,
    model_type="gemma3_text",
    defaults={
        **DEFAULTS,
        "vocab_size": 262208,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
    },
    block=_gemma3,
)
