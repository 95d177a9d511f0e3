"""Gemma 4: embeddings for each block, shared keys and values, and perhaps experts."""

import dataclasses
from typing import Any

from jaxcomp.llm.models import gemma, rope
from jaxcomp.llm.models.architecture import TokenizerClass
from jaxcomp.llm.models.config import FULL, SLIDING, Config
from jaxcomp.llm.models.dense import Dense
from jaxcomp.llm.models.experts import Experts
from jaxcomp.llm.models.gemma4_parts import (
    ParallelExperts,
    PerLayerInput,
    ScaledRouter,
    SharingAttention,
    WideBlock,
    WideEmbedding,
)
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.norms import RMSNorm, Sandwich

_ACTIVATION, _PER_LAYER = "hidden_activation", "hidden_size_per_layer_input"


def _kind(config: Config, index: int) -> str:
    return FULL if index == config.depth - 1 else config.layer_type(index, 6)


def _own_settings(config: Config, index: int) -> dict[str, Any]:
    """The keys in which a block differs from the config."""
    if "per_layer_config" in config.raw:
        listed = config.raw["per_layer_config"] or {}
        own: dict = next((each for key, each in listed.items() if int(key) == index), {})
        if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise ValueError(
                f"config.json sets {min(unknown)} for one layer, which is not supported."
            )
        return own
    if _kind(config, index) != FULL:
        return {}
    heads = config.flag("attention_k_eq_v") and config.raw.get("num_global_key_value_heads")
    return {"head_dim": config.count("global_head_dim")} | (
        {"num_key_value_heads": heads} if heads else {}
    )


def _attention(config: Config, index: int) -> SharingAttention:
    kind, bias = _kind(config, index), config.flag("attention_bias")
    attention = SharingAttention.read(
        rope.of_layer_type(config.replace(**_own_settings(config, index)), kind),
        window=config.window_of(kind),
        scale=1,
        bias=bias,
        output_bias=bias,
        head_norms=RMSNorm,
    )
    sharing: Any = "gives" if index == _givers(config).get(kind) else None
    return dataclasses.replace(
        attention,
        sharing="takes" if index >= _first_taker(config) else sharing,
        keys_are_values=config.flag("attention_k_eq_v") and kind == FULL,
    )


def _first_taker(config: Config) -> int:
    return config.depth - config.whole("num_kv_shared_layers")


def _givers(config: Config) -> dict[str, int]:
    """For each layer type whose later blocks make no keys and values, the last block that does."""
    first = _first_taker(config)
    last = {_kind(config, index): index for index in range(first)}
    wanted = sorted({_kind(config, index) for index in range(max(first, 0), config.depth)})
    if not last.keys() >= set(wanted):
        raise ValueError("num_kv_shared_layers leaves no block to make the shared keys and values.")
    return {kind: last[kind] for kind in wanted}


def _slots(config: Config) -> dict[str, tuple[int, int]]:
    slots, stop = {}, 0
    for kind, index in _givers(config).items():
        start, stop = stop, stop + 2 * _attention(config, index).key.outputs
        slots[kind] = start, stop
    return slots


def _embedding(config: Config) -> WideEmbedding:
    hidden, vocabulary, per_layer = config.hidden, config.count("vocab_size"), None
    if size := config.whole(_PER_LAYER):
        if config.count("vocab_size_per_layer_input") != vocabulary:
            raise ValueError("config.json must give vocab_size_per_layer_input as vocab_size.")
        norm = RMSNorm.read(config, "per_layer_projection_norm", size)
        per_layer = Dense("per_layer_model_projection", config.depth * size, hidden), norm
    shared = max((stop for _, stop in _slots(config).values()), default=0)
    return WideEmbedding(vocabulary, hidden, hidden**0.5, shared=shared, per_layer=per_layer)


def _experts(config: Config, shared: GatedMLP, before: RMSNorm | None) -> ParallelExperts:
    def norm(name: str, number: int) -> RMSNorm:
        return RMSNorm.read(config, f"{name}_feedforward_layernorm_{number}")

    config = config.replace(num_experts_per_tok=config.count("top_k_experts"))
    router = ScaledRouter.read(config, "router.proj", config.count("num_experts"))
    router = dataclasses.replace(router, epsilon=norm("pre", 2).epsilon)
    one = GatedMLP.read(config, "experts", config.count("moe_intermediate_size"), key=_ACTIVATION)
    plain = Experts.of(router, one)
    return ParallelExperts(
        router,
        plain.routed,
        plain.fused,
        is_fused=True,
        shared=shared,
        routed_norm=Sandwich(norm("pre", 2), norm("post", 2)),
        shared_norm=Sandwich(before, norm("post", 1)),
    )


def _block(config: Config, index: int) -> WideBlock:
    attention, (first, second) = _attention(config, index), gemma.sandwiches(config, RMSNorm)
    is_double = attention.sharing == "takes" and config.flag("use_double_wide_mlp")
    width = config.count("intermediate_size") * (1 + is_double)
    dense, per_layer = GatedMLP.read(config, width=width, key=_ACTIVATION), None
    if size := config.whole(_PER_LAYER):
        gate = Dense("per_layer_input_gate", size, config.hidden)
        output = Dense("per_layer_projection", config.hidden, size)
        norm = Sandwich(None, RMSNorm.read(config, "post_per_layer_input_norm"))
        per_layer = norm, PerLayerInput(gate, output, dense.activation)
    has_experts = config.flag("enable_moe_block")
    return WideBlock(
        first,
        attention,
        Sandwich(None, second.last) if has_experts else second,
        _experts(config, dense, second.first) if has_experts else dense,
        embedding=_embedding(config),
        slot=_slots(config)[_kind(config, index)] if attention.sharing else (0, 0),
        per_layer=per_layer,
    )


GEMMA4 = dataclasses.replace(
    gemma.GEMMA2,
    model_type="gemma4_text",
    tokenizer=TokenizerClass(),
    defaults={
        **{key: value for key, value in gemma.DEFAULTS.items() if key != "query_pre_attn_scalar"},
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144,
        _PER_LAYER: 256,
        "num_kv_shared_layers": 0,
        "num_experts": None,
        "rope_parameters": {
            SLIDING: {"rope_theta": 10_000},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    block=_block,
    embedding=_embedding,
    norm=RMSNorm.read,
    only={"use_bidirectional_attention": "vision", "per_layer_config": ...},
    resizable=(),
)
GEMMA4_UNIFIED = dataclasses.replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    defaults={
        **GEMMA4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        _PER_LAYER: 0,
    },
    only={**GEMMA4.only, _PER_LAYER: 0, "enable_moe_block": False},
)
