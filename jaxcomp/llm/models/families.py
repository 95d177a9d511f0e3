"""The families that jaxcomp reads, and the checks that a config.json belongs to one."""

from collections.abc import Mapping

from jaxcomp.llm.models import (
    deepseek,
    gemma,
    gemma4,
    gpt_oss,
    granite,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_5,
    smollm,
)
from jaxcomp.llm.models.architecture import Architecture
from jaxcomp.llm.models.config import Config, Json
from jaxcomp.llm.models.multimodal import MULTIMODAL

ARCHITECTURES = {
    each.model_type: each
    for each in (
        deepseek.DEEPSEEK_V3,
        *(gemma.GEMMA2, gemma.GEMMA3, gemma4.GEMMA4, gemma4.GEMMA4_UNIFIED),
        gpt_oss.GPT_OSS,
        *(granite.GRANITE, granite.GRANITE_MOE),
        llama.LLAMA,
        *(mistral.MINISTRAL, mistral.MINISTRAL3, mistral.MISTRAL, mistral.MIXTRAL),
        *(olmo.OLMO2, olmo.OLMO3),
        phi.PHI3,
        *(qwen.QWEN2, qwen.QWEN3, qwen.QWEN3_MOE, qwen.QWEN3_VL, qwen.QWEN3_VL_MOE),
        *(qwen3_5.QWEN3_5, qwen3_5.QWEN3_5_MOE),
        smollm.SMOLLM3,
    )
}
# Keys that change the maths of some family, each with the value at which it changes nothing. A
# family that does not read one refuses it: transformers would ignore it, and a server may not.
_NEUTRAL: Mapping[str, object] = {
    "is_causal": True,
    **dict.fromkeys(["rope_interleaved", "rope_interleave", "use_bidirectional_attention"], False),
    **dict.fromkeys(["use_qk_norm", "qk_layer_norms", "parallel_block", "alibi"], False),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"]),
    **dict.fromkeys(["query_pre_attn_scalar", "attention_multiplier", "no_rope_layers"]),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "logits_scaling"], 1),
    **dict.fromkeys(["logit_scale", "scale_emb"], 1),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 0),
    **dict.fromkeys(["shared_intermediate_size", "num_kv_shared_layers"], 0),
    "per_layer_config": {},
}


def find(model_type: object) -> Architecture:
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise ValueError(
            f"The model type {model_type!r} is not supported. jaxcomp reads "
            f"{', '.join(ARCHITECTURES)}, and the text model of {', '.join(MULTIMODAL)}."
        )
    return ARCHITECTURES[model_type]


def configure(architecture: Architecture, given: Json) -> Config:
    """Fills in a text model's defaults, and refuses the keys that it would not honour."""
    unread = {key: value for key, value in _NEUTRAL.items() if key not in architecture.defaults}
    for key, only in (unread | dict(architecture.only)).items():
        if only is not ... and (value := given.get(key)) not in (None, only):
            raise ValueError(
                f"config.json sets {key} to {value!r}. Only {only!r} is supported in a "
                f"{architecture.model_type}."
            )
    stated = {key: value for key, value in given.items() if value or key != "rope_parameters"}
    config = Config({**architecture.defaults, **stated}, frozenset(architecture.defaults))
    depth, kinds = config.depth, config.raw.get("layer_types")
    if kinds and (len(kinds) != depth or any(k not in architecture.layer_types for k in kinds)):
        raise ValueError(
            f"These layer_types are not supported in a {architecture.model_type} of {depth} "
            f"layers: {kinds}."
        )
    return config
