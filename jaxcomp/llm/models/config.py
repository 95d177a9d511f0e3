"""Checked reads of a Hugging Face config.json."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 10_000
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"


def number(raw: Json, key: str, default: float | None = None) -> float:
    """Reads a positive number. `default` stands for a key that is absent or null."""
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json must give {key} as a positive number, not {value!r}.")
    return value


@dataclasses.dataclass(frozen=True)
class Config:
    """A config.json, in `raw`, with its architecture's defaults filled in.

    `known` is the keys of those defaults.
    """

    raw: Json
    known: frozenset[str] = frozenset()

    def replace(self, **changes: object) -> "Config":
        return Config({**self.raw, **changes}, self.known)

    def number(self, key: str) -> float:
        """Reads a positive number."""
        return number(self.raw, key)

    def optional(self, key: str) -> float | None:
        """The same, or None if it is absent or null."""
        return None if self.raw.get(key) is None else self.number(key)

    def whole(self, key: str) -> int:
        """Reads a whole number that may be 0, which null also stands for."""
        return self.count(key) if self.raw.get(key) else 0

    def experts(self, usual: str) -> int:
        """Reads the number of experts. Another of the family's keys for it comes before `usual`."""
        others = (key for key in _EXPERT_COUNTS if key != usual and key in self.known)
        return self.count(next(filter(self.raw.get, others), usual))

    def of_layer(self, key: str, index: int) -> Any:
        """Reads one block's entry in a list."""
        if not isinstance(entries := self.raw.get(key), list) or len(entries) < self.depth:
            raise ValueError(f"config.json must give {key} as a list with an entry for each layer.")
        return entries[index]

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

    def layer_type(self, index: int, period: int) -> str:
        """That of a block. Without `layer_types`, the last of every `period` has full attention."""
        if self.flag("layer_types"):
            return self.of_layer("layer_types", index)
        return SLIDING if (index + 1) % period else FULL

    def window_of(self, kind: str) -> int | None:
        """How many positions a token sees in a block of this type, or None for all."""
        slides = kind == SLIDING and self.raw.get("sliding_window") is not None
        return self.count("sliding_window") if slides else None

    def window(self, index: int, first: int = 0) -> int | None:
        """The same for a block. Without `layer_types`, those from `first` on slide."""
        if self.flag("layer_types"):
            return self.window_of(self.of_layer("layer_types", index))
        return self.window_of(SLIDING if index >= first else FULL)
