"""What each of our families is to llama.cpp."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal

from jaxcomp.llm.io.gguf import hyperparameters as keys
from jaxcomp.llm.io.gguf import rope
from jaxcomp.llm.io.gguf.hyperparameters import Keys, Model

_PARTS = "gate", "up", "down"
# By a module's name or, where llama.cpp has another ending, by a tensor's whole name.
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv", "q_a", "q_b")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in _PARTS},
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in _PARTS},
}
_AFTER = {"post_attention_layernorm": "post_attention_norm"}
_SANDWICH = _AFTER | {
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


@dataclasses.dataclass(frozen=True)
class Family:
    """One of llama.cpp's architectures, as far as one of our families needs it.

    Attributes:
      parts: each gives some metadata, or refuses the model. Later ones override earlier ones.
      names: those of tensors, where they are not in `NAMES`.
      interleaved: whether its RoPE pairs neighbouring dimensions.
      biases: whether its graph adds those that the family's layers can have.
      head: whether the head must be the embedding, or must not.
    """

    architecture: str
    parts: tuple[Callable[[Model], Keys], ...]
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    activation: str = "silu"
    interleaved: bool = False
    biases: bool = False
    head: Literal["tied", "untied"] | None = None


_FULL = keys.heads, keys.no_window
_SLIDING = keys.heads, keys.periodic_window
_LLAMA = Family("llama", (*_FULL, rope.any_angles), interleaved=True, biases=True)
_GRANITE = dataclasses.replace(_LLAMA, architecture="granite", parts=(*_LLAMA.parts, keys.granite))
_GELU = "gelu_pytorch_tanh"
_GEMMA4 = Family(
    "gemma4",
    (keys.heads, keys.gemma4, rope.gemma4),
    {
        **_SANDWICH,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        **{f"experts.{x}_proj": f"ffn_{x}_exps" for x in _PARTS},
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in "12"},
    },
    _GELU,
)
_OLMO = Family("olmo2", (keys.heads, keys.heads_fill_hidden, rope.olmo), _SANDWICH, head="untied")
_QWEN3_5 = Family(
    "qwen35",
    (*_FULL, keys.qwen3_5, rope.sectioned),
    {
        **_AFTER,
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in _PARTS},
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
)

FAMILIES = {
    "deepseek_v3": Family(
        "deepseek2",
        (keys.deepseek, rope.deepseek),
        {
            "self_attn.q_a_layernorm": "attn_q_a_norm",
            "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
            "self_attn.kv_a_layernorm": "attn_kv_a_norm",
            "self_attn.kv_b_proj": "attn_kv_b",
            "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
            **{f"mlp.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in _PARTS},
        },
        interleaved=True,
    ),
    "gemma2": Family(
        "gemma2", (*_SLIDING, keys.gemma2, rope.scaled), _SANDWICH, _GELU, head="tied"
    ),
    "gemma3_text": Family("gemma3", (*_SLIDING, keys.gemma3, rope.gemma3), _SANDWICH, _GELU),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": Family(
        "gpt-oss",
        (*_SLIDING, keys.gpt_oss, keys.only_experts, rope.nearly_scaled),
        {**_AFTER, "self_attn.sinks": "attn_sinks.weight", "mlp.router": "ffn_gate_inp"},
        biases=True,
        head="untied",
    ),
    "granite": _GRANITE,
    "granitemoe": dataclasses.replace(
        _GRANITE,
        architecture="granitemoe",
        parts=(*_GRANITE.parts, keys.only_experts),
        names={
            "block_sparse_moe.router.layer": "ffn_gate_inp",
            **{f"block_sparse_moe.experts.{x}_proj": f"ffn_{x}_exps" for x in _PARTS},
        },
    ),
    "llama": _LLAMA,
    "ministral": _LLAMA,
    "ministral3": Family("mistral3", (*_LLAMA.parts, keys.ministral3), interleaved=True),
    "mistral": _LLAMA,
    "mixtral": dataclasses.replace(
        _LLAMA,
        parts=(*_LLAMA.parts, keys.only_experts),
        names={
            "block_sparse_moe.gate": "ffn_gate_inp",
            **{
                f"block_sparse_moe.experts.w{n}": f"ffn_{x}_exps"
                for n, x in zip("132", _PARTS, strict=True)
            },
        },
    ),
    "olmo2": _OLMO,
    "olmo3": dataclasses.replace(_OLMO, parts=(*_OLMO.parts, keys.periodic_window)),
    "phi3": Family(
        "phi3",
        (*_FULL, keys.heads_fill_hidden, rope.long_or_scaled),
        {"mlp.gate_up_proj": "ffn_up"},
    ),
    "qwen2": Family("qwen2", (*_FULL, keys.heads_fill_hidden, rope.scaled), biases=True),
    "qwen3": Family("qwen3", (*_FULL, rope.scaled)),
    "qwen3_moe": Family("qwen3moe", (*_FULL, keys.only_experts, rope.scaled)),
    "qwen3_vl_text": Family("qwen3vl", (*_FULL, rope.sectioned)),
    "qwen3_vl_moe_text": Family("qwen3vlmoe", (*_FULL, keys.only_experts, rope.sectioned)),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": dataclasses.replace(
        _QWEN3_5, architecture="qwen35moe", parts=(*_QWEN3_5.parts, keys.only_experts)
    ),
    "smollm3": Family("smollm3", (*_FULL, keys.smollm3, rope.scaled), interleaved=True),
}
