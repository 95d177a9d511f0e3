"""A tiny config for each family and variant, and random models that transformers makes of them."""

import json

import jax
import numpy as np
import pytest

import jaxcomp
from tests import tiny_llm
from tests.tiny_llm import TOKENS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Equal sizes let one compiled solver serve most layers of all families.
SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TUNED_YARN = YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 8,
}
HEADS = {"head_dim": 8}
WINDOW = {"sliding_window": 5}
SLIDING = WINDOW | {"use_sliding_window": True}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = HEADS | MIXED | {"query_pre_attn_scalar": 5}
GEMMA4 = HEADS | MIXED | {"global_head_dim": 16, "vocab_size_per_layer_input": 96}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    **{"kv_lora_rank": 32, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 8},
    **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2},
    "moe_intermediate_size": 64,
}
QWEN3_5 = HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "partial_rotary_factor": 0.5,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 4, "linear_value_head_dim": 8},
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "image_size": 8, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}


def text(model_type, *settings, **more):
    merged = {key: value for each in settings for key, value in each.items()}
    return {"model_type": model_type, **SIZES, **merged, **more}


def multimodal(model_type, text_config, tower, **more):
    return {"model_type": model_type, "text_config": text_config, "vision_config": tower, **more}


CONFIGS = {
    "llama": text("llama", num_key_value_heads=None, head_dim=None, rope_scaling=None),
    "llama biases": text(
        "llama", attention_bias=True, mlp_bias=True, head_dim=16, rms_norm_eps=0.1
    ),
    "mistral": text("mistral", WINDOW),
    "qwen2": text("qwen2", SLIDING, max_window_layers=1, rope_scaling=YARN, hidden_act="gelu"),
    "qwen3": text("qwen3", HEADS, SLIDING, MIXED, attention_bias=True),
    "gemma2": text("gemma2", GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3": text("gemma3_text", GEMMA, rope_local_base_freq=50, rope_scaling=YARN),
    "gemma4": text(
        "gemma4_text",
        GEMMA4,
        num_hidden_layers=4,
        layer_types=MIXED["layer_types"] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        intermediate_size=32,
        hidden_size_per_layer_input=32,
        final_logit_softcapping=3.0,
    ),
    "gemma4 experts": text(
        "gemma4_text",
        GEMMA4,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=64,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
    "phi3": text("phi3", WINDOW, rope_scaling=LONG, original_max_position_embeddings=8),
    "phi4": text("phi3", partial_rotary_factor=0.5, tie_word_embeddings=True),
    "olmo2": text("olmo2", attention_bias=True),
    "olmo3": text("olmo3", MIXED, rope_scaling=YARN),
    "granite": text("granite", GRANITE, mlp_bias=True, rope_scaling=LONG),
    "smollm3": text("smollm3", SLIDING, no_rope_layer_interval=2),
    "ministral": text("ministral", HEADS, MIXED),
    "ministral3": text(
        "ministral3",
        HEADS,
        rope_parameters=YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5},
    ),
    "mixtral": text("mixtral", LOCAL_EXPERTS),
    "qwen3_moe": text("qwen3_moe", EXPERTS, mlp_only_layers=[0]),
    "granitemoe": text("granitemoe", GRANITE, LOCAL_EXPERTS, tie_word_embeddings=True),
    "granitemoe biases": text("granitemoe", GRANITE, LOCAL_EXPERTS, attention_bias=True),
    "gpt_oss": text("gpt_oss", HEADS, MIXED, LOCAL_EXPERTS),
    "deepseek_v3": text(
        "deepseek_v3", DEEPSEEK, q_lora_rank=32, first_k_dense_replace=1, rope_scaling=TUNED_YARN
    ),
    "qwen3_5": text("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": text("qwen3_5_moe_text", QWEN3_5_MOE),
}
CONFIGS |= {
    "gemma3 vision": multimodal("gemma3", CONFIGS["gemma3"], SIGLIP, mm_tokens_per_image=4),
    "gemma4 vision": multimodal(
        "gemma4",
        CONFIGS["gemma4 experts"],
        SIGLIP | HEADS | {"num_key_value_heads": 2, "position_embedding_size": 8},
    ),
    "gemma4_unified": multimodal("gemma4_unified", text("gemma4_unified_text", GEMMA4), None),
    "mistral3": multimodal("mistral3", CONFIGS["ministral3"], SIGLIP | {"head_dim": 16}),
    "idefics3": multimodal("idefics3", CONFIGS["llama"], SIGLIP, pad_token_id=0),
    "smolvlm": multimodal("smolvlm", CONFIGS["llama"], SIGLIP, pad_token_id=0),
    "qwen3_vl": multimodal("qwen3_vl", text("qwen3_vl_text", HEADS, MROPE), QWEN_TOWER),
    "qwen3_vl_moe": multimodal(
        "qwen3_vl_moe", text("qwen3_vl_moe_text", HEADS, EXPERTS, MROPE), QWEN_TOWER
    ),
    "qwen3_5 vision": multimodal("qwen3_5", CONFIGS["qwen3_5"], QWEN_TOWER),
    "qwen3_5_moe vision": multimodal("qwen3_5_moe", CONFIGS["qwen3_5_moe"], QWEN_TOWER),
    "deepseek_v3 plain": text(
        "deepseek_v3",
        DEEPSEEK,
        q_lora_rank=None,
        first_k_dense_replace=0,
        rope_interleave=False,
        norm_topk_prob=False,
    ),
    "tied": text("llama", tie_word_embeddings=True, rope_theta=50, sliding_window=3),
    "linear rope": text(
        "llama",
        rope_theta=50.0,
        rope_parameters={"rope_type": "default", "rope_theta": 7.0},
        rope_scaling={"type": "linear", "factor": 2.0},
    ),
    "llama3 rope": text("llama", rope_parameters=LLAMA3 | {"rope_theta": 500.0}),
    "tuned yarn": text("llama", rope_parameters=TUNED_YARN, hidden_act="gelu_pytorch_tanh"),
    "proportional rope": text(
        "llama", rope_scaling={"rope_type": "proportional", "partial_rotary_factor": 0.5}
    ),
    "idle window": text("qwen2", WINDOW, max_window_layers=0, hidden_act="relu2"),
}


def _auto(config):
    is_multimodal = hasattr(config, "vision_config")
    return getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
    )


def write(folder, config, dtype="float32", **saving):
    """Saves a random model, under a config.json that holds only the given keys."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    parsed = transformers.AutoConfig.from_pretrained(folder)
    model = _auto(parsed).from_config(parsed)
    for tensor in model.state_dict().values():
        tensor += 0.2 * torch.randn_like(tensor)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    named = {"architectures": [type(model).__name__], "dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config | named))
    tiny_llm.write_tokenizer(folder)
    return folder


def their_model(folder):
    """Only eager attention caps scores."""
    model, info = _auto(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not {key: names for key, names in info.items() if names}
    return model


def their_logits(folder, tokens=TOKENS):
    with torch.no_grad():
        return their_model(folder)(torch.tensor(tokens)).logits.numpy()


def our_logits(folder, tokens=TOKENS):
    apply, params = jaxcomp.llm.load(folder, dtype="float32")
    return np.asarray(jax.jit(apply)(params, tokens))


def quantize(model, out, **options):
    rows = np.random.default_rng(1).integers(0, 96, (9, 48))
    return jaxcomp.llm.quantize(model, out, calibration=rows, samples=8, length=48, **options)
