"""Quantizes a language model with llm-compressor, the peer in `benchmarks.language_model`."""

import argparse
from pathlib import Path
from typing import Any

import datasets
import llmcompressor
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier


def modifiers(scheme_name: str, observer: str | None, group_size: int) -> list[Any]:
    """The peer's preset for a scheme, with its own defaults for all but the group size."""
    scheme = preset_name_to_scheme(scheme_name.upper().replace("-", "_"), ["Linear"])
    if scheme.weights.group_size and scheme.weights.type == "int":
        scheme.weights.group_size = group_size
    if observer:
        scheme.weights.observer = observer
    gptq = GPTQModifier(config_groups={"layers": scheme}, ignore=["lm_head"])
    return [SmoothQuantModifier(), gptq] if scheme_name == "w8a8" else [gptq]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "--out", "--calibration", "--scheme", "--observer", "--dtype"):
        parser.add_argument(name)
    for name in ("--samples", "--length", "--group-size"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode(Path(args.calibration).read_text("utf-8"), add_special_tokens=False)
    starts = range(0, args.samples * args.length, args.length)
    windows = [
        {"input_ids": ids[start : start + args.length], "attention_mask": [1] * args.length}
        for start in starts
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    llmcompressor.oneshot(
        model=model,
        processor=tokenizer,
        recipe=modifiers(args.scheme, args.observer, args.group_size),
        dataset=datasets.Dataset.from_list(windows),
        num_calibration_samples=args.samples,
        max_seq_length=args.length,
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(args.out, save_compressed=True)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
