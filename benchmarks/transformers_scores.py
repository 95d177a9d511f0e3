"""Scores checkpoints in transformers, in float32, so that none of jaxcomp's code is the judge."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers

from examples import packed_experts

packed_experts.register()  # The peer's Granite does not load without.


def load(name: str | Path) -> Any:
    model, keys = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    if problems := {kind: names for kind, names in keys.items() if names}:
        raise ValueError(f"{name} does not load cleanly: {problems}")
    if (quantizer := getattr(model, "hf_quantizer", None)) and "fp4" in str(model.config):
        quantizer.compressor.decompress_model(model)  # Otherwise the first call would.
    # Experts are expanded in their scales' dtype, and FP4 in bfloat16.
    return torch.nn.Module.float(model).eval()


@torch.no_grad()
def log_probabilities(model: Any, window: torch.Tensor) -> torch.Tensor:
    return torch.log_softmax(model(window[None], use_cache=False).logits[0, :-1], -1)


class Judge:
    """Holds a float model's predictions for the first windows of a text."""

    def __init__(self, name: str, text: Path, count: int, length: int) -> None:
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), load(name)
        ids = tokenizer.encode(text.read_text("utf-8"), add_special_tokens=False, verbose=False)
        self._windows = torch.tensor(ids[: count * length]).reshape(count, length)
        self._expected = [log_probabilities(model, window) for window in self._windows]

    def score(self, model: Any = None) -> tuple[float, float]:
        """Returns a model's perplexity and KL divergence. With none, the float model's."""
        totals = torch.zeros(2, dtype=torch.float64)
        for window, expected in zip(self._windows, self._expected, strict=True):
            actual = expected if model is None else log_probabilities(model, window)
            totals[0] += torch.nn.functional.nll_loss(actual, window[1:])
            totals[1] += torch.nn.functional.kl_div(
                actual, expected, reduction="batchmean", log_target=True
            )
        loss, kl = (totals / len(self._windows)).tolist()
        return math.exp(loss), kl
