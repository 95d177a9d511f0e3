"""The metadata from which llama.cpp builds a model's graph, less the architecture's prefix.

Each function gives the keys for one part of a model. It raises `Mismatch` if no values of them
would make llama.cpp compute what transformers does.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np

from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.experts import Experts
from jaxcomp.llm.models.latent_attention import LatentAttention
from jaxcomp.llm.models.linear_attention import LinearAttention
from jaxcomp.llm.models.mlp import ACTIVATIONS
from jaxcomp.llm.models.spec import Spec

# A value's type decides how it is stored. An array is a tensor, and has no prefix.
Keys = dict[str, bool | int | float | str | list[int] | list[bool] | np.ndarray]

WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_MOST_LAYERS = _MOST_EXPERTS = 512


class Mismatch(ValueError):
    """Its message says what llama.cpp does, and follows those words."""


def require(condition: object, what_llama_cpp_does: str) -> None:
    if not condition:
        raise Mismatch(what_llama_cpp_does)


@dataclasses.dataclass(frozen=True)
class Model:
    """A text model, and its config.json with the family's defaults.

    Attributes:
      cautions: what the user is to be told about the file. Describing the model adds to them.
    """

    spec: Spec
    config: Config
    cautions: list[str] = dataclasses.field(default_factory=list)

    @property
    def attentions(self) -> list[Any]:
        """The mixers that have a softmax."""
        mixers = (block.attention for block in self.spec.blocks)
        return [each for each in mixers if isinstance(each, Attention | LatentAttention)]

    @property
    def mixtures(self) -> list[Experts]:
        return [block.experts for block in self.spec.blocks if block.experts]

    @property
    def windows(self) -> list[int | None]:
        return [each.softmax.window for each in self.attentions]

    @property
    def context(self) -> int:
        return self.config.count("max_position_embeddings")


def _each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _period(marked: Sequence[bool]) -> int | None:
    """The number of blocks of which the last, and only the last, is marked."""
    period = marked.index(True) + 1 if any(marked) else len(marked) + 1
    return period if all(x == (i % period == period - 1) for i, x in enumerate(marked)) else None


def sizes(model: Model) -> Keys:
    spec = model.spec
    require(spec.depth <= _MOST_LAYERS, f"runs at most {_MOST_LAYERS} blocks")
    require(model.attentions, "needs a block with full attention")
    first = model.attentions[0]
    return {
        "vocab_size": spec.vocabulary,
        "context_length": model.context,
        "embedding_length": spec.hidden,
        "block_count": spec.depth,
        "feed_forward_length": spec.blocks[0].mlp.width,
        "attention.head_count": first.heads,
        "attention.layer_norm_rms_epsilon": float(model.config.optional("rms_norm_eps") or 1e-6),
    }


def heads(model: Model) -> Keys:
    last = model.attentions[-1]
    lengths = dict.fromkeys(["attention.key_length", "attention.value_length"], last.head_size)
    return {"attention.head_count_kv": _each([x.kv_heads for x in model.attentions]), **lengths}


def heads_fill_hidden(model: Model) -> Keys:
    fills = model.attentions[0].output.inputs == model.spec.hidden
    require(fills, "takes head_dim to be hidden_size / num_attention_heads")
    return {}


def no_window(model: Model) -> Keys:
    """Within a window, attention is full. So the file's context ends there."""
    if (context := min(filter(None, [*model.windows, model.context]))) < model.context:
        model.cautions.append(
            f"llama.cpp has no sliding window for this family, so the file's context is the "
            f"window's {context:,} tokens, and not {model.context:,}."
        )
    return {"context_length": context}


def periodic_window(model: Model) -> Keys:
    period = _period([window is None for window in model.windows])
    require(period, "needs layer_types in which full attention comes at a fixed interval")
    assert period is not None
    return {WINDOW: model.windows[0] or model.context, PATTERN: period}


def experts(model: Model) -> Keys:
    first = model.mixtures[0] if model.mixtures else None
    require(first, "needs a block with experts")
    assert first is not None
    count = first.router.layer.outputs
    require(count <= _MOST_EXPERTS, f"runs at most {_MOST_EXPERTS} experts")
    keys: Keys = {
        "expert_count": count,
        "expert_used_count": first.router.active,
        "expert_feed_forward_length": first.width,
    }
    if first.shared is not None:
        keys["expert_shared_feed_forward_length"] = first.shared.width
    return keys


def only_experts(model: Model) -> Keys:
    require(len(model.mixtures) == model.spec.depth, "needs experts in every block")
    require(model.mixtures[0].router.normalizes, "takes norm_topk_prob to be true")
    return experts(model)


def granite(model: Model) -> Keys:
    spec = model.spec
    return {
        "embedding_scale": float(spec.start.scale),
        "residual_scale": float(spec.blocks[0].residual),
        "attention.scale": float(model.attentions[0].softmax.scale),
        "logit_scale": float(spec.logits.temperature),
    }


def ministral3(model: Model) -> Keys:
    first = model.attentions[0]
    if not first.growth:
        return {}
    return {
        "attention.temperature_scale": float(first.growth),
        "rope.scaling.original_context_length": first.period,
    }


def smollm3(model: Model) -> Keys:
    still = [each.rope is None for each in model.attentions]
    usual = [number % 4 == 3 for number in range(len(still))]
    require(still == usual, "leaves RoPE out of every fourth block, whatever no_rope_layers says")
    return {}


def gpt_oss(model: Model) -> Keys:
    config = model.config
    clamp = config.number("swiglu_alpha"), config.number("swiglu_limit")
    require(clamp == (1.702, 7), "takes swiglu_alpha to be 1.702, and swiglu_limit to be 7")
    require(config.flag("attention_bias"), "takes attention_bias to be true")
    return {}


def _gemma_scale(model: Model, depth_of_27b: int) -> None:
    """No key holds it. llama.cpp knows the one published exception by its depth."""
    first, spec = model.attentions[0], model.spec
    size = spec.hidden // first.heads if spec.depth == depth_of_27b else first.head_size
    is_usual = math.isclose(first.softmax.scale, size**-0.5)
    require(is_usual, f"takes query_pre_attn_scalar to be {size}")


def gemma2(model: Model) -> Keys:
    _gemma_scale(model, 46)
    inner, last = model.attentions[0].softmax.cap, model.spec.logits.cap
    require(inner and last, "needs attn_logit_softcapping and final_logit_softcapping")
    return {"attn_logit_softcapping": float(inner), "final_logit_softcapping": float(last or 0)}


def gemma3(model: Model) -> Keys:
    _gemma_scale(model, 62)
    require(model.attentions[0].softmax.cap is None, "has no attn_logit_softcapping")
    return {"final_logit_softcapping": float(model.spec.logits.cap or 0)}


def gemma4(model: Model) -> Keys:
    config, attentions = model.config, model.attentions
    slides = [window is not None for window in model.windows]
    sliding = next((each for each in attentions if each.softmax.window), attentions[-1])
    require(
        all(x.head_size == (sliding if x.softmax.window else attentions[-1]).head_size
            for x in attentions),
        "has one head_dim for each layer type",
    )  # fmt: skip
    shared = config.whole("num_kv_shared_layers")
    require(
        all(number == len(slides) - shared - 1 - slides[number]
            for number, x in enumerate(attentions) if x.sharing == "gives"),
        "shares the keys and values of a sliding block and of the full one after it",
    )  # fmt: skip
    dense = [(x.experts.shared if x.experts else None) or x.mlp for x in model.spec.blocks]
    return {
        WINDOW: sliding.softmax.window or model.context,
        PATTERN: slides,
        "feed_forward_length": _each([mlp.width for mlp in dense]),
        "attention.key_length_swa": sliding.head_size,
        "attention.value_length_swa": sliding.head_size,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config.whole("hidden_size_per_layer_input"),
        "final_logit_softcapping": float(model.spec.logits.cap or 0),
        **(experts(model) if model.mixtures else {}),
    }


def qwen3_5(model: Model) -> Keys:
    mixers = [block.attention for block in model.spec.blocks]
    linear = [each for each in mixers if isinstance(each, LinearAttention)]
    period = _period([not isinstance(each, LinearAttention) for each in mixers])
    require(
        linear and period, "needs layer_types in which full attention comes at a fixed interval"
    )
    assert period is not None
    first = linear[0]
    require(
        first.key_size == first.norm.size, "takes linear_value_head_dim to be linear_key_head_dim"
    )
    return {
        "full_attention_interval": period,
        "ssm.conv_kernel": first.taps,
        "ssm.inner_size": first.output.inputs,
        "ssm.state_size": first.key_size,
        "ssm.time_step_rank": first.heads,
        "ssm.group_count": first.key_heads,
    }


def deepseek(model: Model) -> Keys:
    """Its cache holds the latent, which is to llama.cpp one head of keys and values."""
    spec, config, first = model.spec, model.config, model.attentions[0]
    rank, query_rank = first.key_value_up[0].size, config.whole("q_lora_rank")
    is_lite = spec.depth in (26, 27) or (spec.depth, spec.vocabulary) == (48, 128256)
    require(not (is_lite and query_rank), f"has no q_lora_rank in a model of {spec.depth} blocks")
    require(
        (config.optional("rms_norm_eps") or 0) <= 1e-5,
        "applies rms_norm_eps to the latents too, where one above 1e-5 would show",
    )
    keys = experts(model) | {
        "attention.head_count_kv": 1,
        "attention.key_length": first.latent.outputs,
        "attention.value_length": rank,
        "attention.key_length_mla": first.sizes[0],
        "attention.value_length_mla": first.sizes[1],
        "attention.q_lora_rank": query_rank,
        "attention.kv_lora_rank": rank,
        "leading_dense_block_count": spec.depth - len(model.mixtures),
        "expert_shared_count": config.count("n_shared_experts"),
        "expert_weights_scale": float(config.number("routed_scaling_factor")),
        "expert_weights_norm": config.flag("norm_topk_prob"),
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }
    if (kept := config.count("topk_group")) < (groups := config.count("n_group")):
        keys |= {"expert_group_count": groups, "expert_group_used_count": kept}
    return keys


def require_activation(model: Model, activation: str) -> None:
    for block in model.spec.blocks:
        mlp: Any = block.experts.routed if block.experts else block.mlp
        is_same = ACTIVATIONS[mlp.activation] is ACTIVATIONS[activation]
        require(is_same, f"has the activation {activation}, and not {mlp.activation}")
