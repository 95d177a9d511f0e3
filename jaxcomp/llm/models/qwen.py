"""Qwen2, which biases its queries, keys and values, and Qwen3, which normalizes each head.

Qwen3 may have experts, and be the text model of Qwen3-VL.
"""

import dataclasses

from jaxcomp.llm.models.architecture import DENSE, SPARSE, Architecture, TokenizerClass
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import FULL, SLIDING, Config
from jaxcomp.llm.models.experts import Experts, Router
from jaxcomp.llm.models.llama import LLAMA, pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.norms import RMSNorm
from jaxcomp.llm.models.parts import FeedForward


def _window(config: Config, index: int) -> int | None:
    if not config.flag("use_sliding_window"):
        return None
    return config.window(index, first=config.raw["max_window_layers"])


def _qwen2(config: Config, index: int) -> Block:
    attention = Attention.read(config, window=_window(config, index), bias=True)
    return pre_norm_block(config, attention, GatedMLP.read(config))


def _qwen3(config: Config, window: int | None, mlp: FeedForward) -> Block:
    bias = config.flag("attention_bias")
    attention = Attention.read(
        config, window=window, bias=bias, output_bias=bias, head_norms=RMSNorm
    )
    return pre_norm_block(config, attention, mlp)


def experts(config: Config, normalizes: bool) -> Experts:
    router = Router.read(config, "mlp.gate", config.experts("num_experts"), normalizes=normalizes)
    one = GatedMLP.read(config, "mlp.experts", config.count("moe_intermediate_size"))
    return Experts.of(router, one)


def _is_dense(config: Config, index: int) -> bool:
    listed = index in (config.raw.get("mlp_only_layers") or ())
    return listed or (index + 1) % config.count("decoder_sparse_step") > 0


def _moe(config: Config, index: int) -> Block:
    window = config.window_of(SLIDING if config.flag("use_sliding_window") else FULL)
    if _is_dense(config, index):
        return _qwen3(config, window, GatedMLP.read(config))
    return _qwen3(config, window, experts(config, config.flag("norm_topk_prob")))


def _vl_moe(config: Config, index: int) -> Block:
    if _is_dense(config, index):
        return _qwen3(config, None, GatedMLP.read(config))
    mlp = experts(config, normalizes=True)
    fused = *mlp.fused, mlp.fused[0]._replace(transposed=True)
    return _qwen3(config, None, dataclasses.replace(mlp, fused=fused, is_fused=True))


QWEN2 = Architecture(
    model_type="qwen2",
    tokenizer=TokenizerClass("Qwen2Tokenizer", fixed=True),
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
    layer_types=(FULL, SLIDING),
)
QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    tokenizer=TokenizerClass("Qwen2Tokenizer"),
    defaults={**QWEN2.defaults, "head_dim": 128},
    block=lambda config, index: _qwen3(config, _window(config, index), GatedMLP.read(config)),
    only={"use_qk_norm": ...},  # Qwen3-Coder states it. The norms are there either way.
    resizable=DENSE,
)
QWEN3_MOE = Architecture(
    model_type="qwen3_moe",
    tokenizer=TokenizerClass("Qwen2Tokenizer"),
    defaults={
        **QWEN2.defaults,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_local_experts": None,
        "num_experts_per_tok": 8,
    },
    block=_moe,
    only=QWEN3.only,
    resizable=SPARSE,
)
_VL = {"max_position_embeddings": 128000, "rope_theta": 500_000}
QWEN3_VL = Architecture(
    model_type="qwen3_vl_text",
    defaults={**QWEN3.defaults, **_VL},
    block=lambda config, _: _qwen3(config, None, GatedMLP.read(config)),
    only=QWEN3.only,
    resizable=DENSE,
)
QWEN3_VL_MOE = Architecture(
    model_type="qwen3_vl_moe_text",
    defaults={
        **QWEN3_MOE.defaults,
        **_VL,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "tie_word_embeddings": True,
        "moe_intermediate_size": 1408,
        "num_experts": 60,
        "num_experts_per_tok": 4,
    },
    block=_vl_moe,
    only={**QWEN3.only, "norm_topk_prob": True},
    resizable=SPARSE,
)
