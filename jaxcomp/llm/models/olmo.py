"""OLMo 2 and 3, which normalize what a branch returns, and all heads' queries and keys as one."""

import dataclasses

from jaxcomp.llm.models import rope
from jaxcomp.llm.models.architecture import ALWAYS_GENERIC, Architecture
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import FULL, SLIDING, Config
from jaxcomp.llm.models.llama import LLAMA
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.norms import RMSNorm, Sandwich

_THETA = 500_000


def _block(config: Config, window: int | None) -> Block:
    bias = config.flag("attention_bias")
    attention = Attention.read(config, window=window, bias=bias, output_bias=bias)
    q_norm = RMSNorm.read(config, "self_attn.q_norm", attention.query.outputs)
    k_norm = RMSNorm.read(config, "self_attn.k_norm", attention.key.outputs)
    return Block(
        attention_norm=Sandwich(None, RMSNorm.read(config, "post_attention_layernorm")),
        attention=dataclasses.replace(attention, head_norms=(q_norm, k_norm)),
        mlp_norm=Sandwich(None, RMSNorm.read(config, "post_feedforward_layernorm")),
        mlp=GatedMLP.read(config),
    )


def _olmo3(config: Config, index: int) -> Block:
    kind = config.layer_type(index, 4)
    theta = config.number("rope_theta") if kind == FULL else _THETA
    return _block(rope.of_layer_type(config, kind, theta), config.window_of(kind))


OLMO2 = Architecture(
    model_type="olmo2",
    tokenizer=ALWAYS_GENERIC,
    defaults={**LLAMA.defaults, "vocab_size": 50304, "rms_norm_eps": 1e-5},
    block=lambda config, _: _block(config, None),
)
OLMO3 = Architecture(
    model_type="olmo3",
    tokenizer=ALWAYS_GENERIC,
    defaults={**OLMO2.defaults, "rope_theta": _THETA, "sliding_window": 4096},
    block=_olmo3,
    layer_types=(FULL, SLIDING),
)
