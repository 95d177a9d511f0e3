"""Checked reads of a Hugging Face config.json."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]

_MOST_LAYERS = 10_000


def number(raw: Json, key: str, default: float | None = None) -> float:
    """Reads a positive number. `default` stands for a key that is absent or null."""
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json must give {key} as a positive number, not {value!r}.")
    return value


@dataclasses.dataclass(frozen=True)
class Config:
    """A config.json, in `raw`, with its architecture's defaults filled in."""

    raw: Json

    def count(self, key: str, default: int | None = None) -> int:
        """Reads a positive whole number."""
        if (value := number(self.raw, key, default)) % 1:
            raise ValueError(f"config.json must give {key} as a whole number, not {value!r}.")
        return int(value)

    def flag(self, key: str) -> bool:
        return bool(self.raw.get(key))

    @property
    def hidden(self) -> int:
        return self.count("hidden_size")

    @property
    def depth(self) -> int:
        if (depth := self.count("num_hidden_layers")) > _MOST_LAYERS:
            raise ValueError(
                f"config.json asks for {depth} layers, and the limit is {_MOST_LAYERS}."
            )
        return depth

    def window(self, index: int, first: int = 0) -> int | None:
        """How many positions a token sees in block `index`, or None for all.

        `layer_types` says which blocks slide. Without it, those from `first` on do.
        """
        kinds = self.raw.get("layer_types")
        slides = kinds[index] == "sliding_attention" if kinds else index >= first
        if not slides or self.raw.get("sliding_window") is None:
            return None
        return self.count("sliding_window")
