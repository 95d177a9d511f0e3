"""Granite, dense or with experts: Llama with four multipliers."""

import dataclasses

from jaxcomp.llm.models.architecture import ALWAYS_GENERIC, Architecture, Names, Twin
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.ends import Embedding, Logits
from jaxcomp.llm.models.experts import Experts, Fused, Router
from jaxcomp.llm.models.llama import LLAMA, pre_norm_block
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.parts import FeedForward

_MULTIPLIERS = (
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
    "logits_scaling",
)
_MOE = "block_sparse_moe"


def _block(config: Config, mlp: FeedForward) -> Block:
    bias, scale = config.flag("attention_bias"), config.number("attention_multiplier")
    attention = Attention.read(config, scale=scale, bias=bias, output_bias=bias)
    block = pre_norm_block(config, attention, mlp)
    return dataclasses.replace(block, residual=config.number("residual_multiplier"))


def _experts(config: Config) -> Experts:
    router = Router.read(config, f"{_MOE}.router.layer", config.count("num_local_experts"))
    experts = Experts.of(router, GatedMLP.read(config, f"{_MOE}.experts"))
    published = Fused(f"{_MOE}.input_linear.weight", f"{_MOE}.output_linear.weight")
    return dataclasses.replace(experts, fused=(published, *experts.fused), is_fused=True)


def _as_mixtral(config: Config) -> Twin | None:
    """The residual stream is divided by its multiplier, which norms undo but for their epsilon."""
    if config.flag("attention_bias"):
        return None
    embedding, residual, attention, temperature = map(config.number, _MULTIPLIERS)
    head_size = config.count("head_dim", config.hidden // config.count("num_attention_heads"))
    table = embedding / residual
    settings = {key: value for key, value in config.raw.items() if key not in _MULTIPLIERS}
    settings |= {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_key_value_heads": config.count(
            "num_key_value_heads", config.count("num_attention_heads")
        ),
        "rms_norm_eps": config.number("rms_norm_eps") / residual**2,
        "sliding_window": None,
    }
    return Twin(
        config=settings,
        factors={
            "embed_tokens.weight": table,
            "lm_head.weight": table,
            "norm.weight": 1 / (table * temperature),
            "self_attn.q_proj.weight": attention * head_size**0.5,
        },
        renamed={"router.layer": "gate", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    )


GRANITE = Architecture(
    model_type="granite",
    tokenizer=ALWAYS_GENERIC,
    defaults={**LLAMA.defaults, **dict.fromkeys(_MULTIPLIERS, 1)},
    block=lambda config, _: _block(config, GatedMLP.read(config, bias=config.flag("mlp_bias"))),
    embedding=lambda config: Embedding.read(config, config.number("embedding_multiplier")),
    logits=lambda config: Logits(temperature=config.number("logits_scaling")),
)
GRANITE_MOE = dataclasses.replace(
    GRANITE,
    model_type="granitemoe",
    defaults={
        **GRANITE.defaults,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
    },
    block=lambda config, _: _block(config, _experts(config)),
    names=Names(aliases=((r"\.router\.weight$", ".router.layer.weight"),)),
    twin=_as_mixtral,
    resizable=("experts", "blocks"),
)
