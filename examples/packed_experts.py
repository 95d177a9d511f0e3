"""Lets transformers load the packed experts of gpt-oss, Gemma 4, Qwen3-VL and Granite.

    python examples/packed_experts.py FOLDER "A prompt"

compressed-tensors has tensors for each expert. transformers joins them for Mixtral, Qwen3-MoE,
Qwen3.5 and DeepSeek-V3. For the families here it draws the experts at random instead, unless
`register` has been called. jaxcomp's own Granite needs it only if its attention has biases.
"""

import sys

import transformers
from transformers import conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
)


def joined(
    part: str = "weight", suffix: str = "", *, interleaved: bool = False, transposed: bool = False
) -> list[WeightConverter]:
    """The rules that make the two fused tensors from the weights, or biases, of single experts."""
    last = [Transpose(1, 2)] * transposed
    both = [Concatenate(dim=1), *[Interleave(dim=1, inverse=True)] * interleaved]
    return [
        WeightConverter(
            source_patterns=[f"experts.*.{layer}_proj.{part}" for layer in fused.split("_")],
            target_patterns=f"experts.{fused}_proj{suffix}",
            operations=[MergeModulelist(dim=0), *steps, *last],
        )
        for fused, steps in {"gate_up": both, "down": []}.items()
    ]


def register() -> None:
    """Call it once, before `from_pretrained`."""
    rules = {name: joined() for name in ("gemma4_text", "granitemoe", "qwen3_vl_moe")}
    rules["gpt_oss"] = [
        *joined(interleaved=True, transposed=True),
        *joined("bias", "_bias", interleaved=True),
    ]
    for name, added in rules.items():
        known = conversion_mapping.get_checkpoint_conversion_mapping(name) or []
        conversion_mapping.register_checkpoint_conversion_mapping(name, known + added, True)


if __name__ == "__main__":
    register()
    folder, prompt = sys.argv[1:]
    print(transformers.pipeline("text-generation", folder)(prompt)[0]["generated_text"])
