"""Spends a target size on the layers whose rounding would change the model's output most."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxcomp.llm.assignment import Menus
from jaxcomp.llm.io.writer import Writer
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics import allocation
from jaxcomp.numerics.formats import Format
from jaxcomp.spelling import option

# The share of its target that a result takes at least.
FILLED = 0.98
# For each layer, the KL divergence that each format is expected to add.
Effects = Mapping[str, Mapping[Format, float]]


class _Scale(NamedTuple):
    """A target and the least that can be reached, in bytes, and how the user's option counts."""

    option: str
    target: float
    least: float
    unit: float
    suffix: str


@dataclasses.dataclass(frozen=True)
class Budget:
    """A target, and the choices that can meet it.

    Attributes:
      size: the most bytes of the files of weights, or None.
      bits: or else the most bits of a quantized weight, with its scales, on average.
      settled: the formats that are not to be chosen.
      overhead: the bytes of the files that belong to no tensor of the text model.
      is_guess: whether the weights may yet change those two. No target is refused until then.
    """

    size: int | None
    bits: float | None
    spec: Spec
    kind: type[Writer]
    settled: Mapping[str, Format]
    menus: Menus
    dtype: np.dtype
    overhead: int
    is_guess: bool

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        tables = dict.fromkeys(self.spec.tables(), (self.spec.vocabulary, self.spec.hidden))
        return {name: layer.shape for name, layer in self.spec.layers().items()} | tables

    def _formats(self, picks: list[int]) -> dict[str, Format]:
        chosen = zip(self.menus.items(), picks, strict=True)
        found = {name: menu[pick % len(menu)] for (group, menu), pick in chosen for name in group}
        found |= self.settled
        return {name: found[name] for name in self._shapes if name in found}

    def _bytes(self, name: str, format_: Format) -> int:
        once = self.kind.layer_bytes(format_, self._shapes[name], self.dtype)
        return self.kind.copies(self.spec, name) * once

    @functools.cached_property
    def _products(self) -> dict[str, int]:
        """The weights that a token is multiplied by, in each layer."""
        spec = self.spec
        found = {name: x.active * x.outputs * x.inputs for name, x in spec.layers().items()}
        return found | {spec.head_table: spec.vocabulary * spec.hidden}

    def _time(self, name: str, format_: Format) -> float:
        return self._products.get(name, 0) * self.kind.TIMES.get(format_.name, 1)

    def choose(self, effects: Effects | None = None) -> dict[str, Format]:
        """Returns each layer's format. Without `effects`, all weights are taken to count alike."""

        def effect(name: str, format_: Format) -> float:
            if effects is not None:
                return effects[name][format_]
            weights = math.prod(self._shapes[name])
            once = self._bytes(name, format_) / self.kind.copies(self.spec, name)
            return weights * 4.0 ** (-8 * once / weights)

        sizes, errors = self._table(self._bytes), self._table(effect)
        smallest = self._formats(sizes.argmin(1).tolist())
        sizes -= sizes.min(1, keepdims=True)
        room = self._room(smallest, sizes.max(1).sum())
        picks = allocation.least_error(sizes, errors, self._table(self._time), room)
        if effects is not None:
            self._warn_of_spare(smallest, room - sizes[range(len(picks)), picks].sum())
        return self._formats(picks)

    def _table(self, cost: Callable[[str, Format], float]) -> np.ndarray:
        """[groups, choices], in which a short menu starts over."""
        width = max(map(len, self.menus.values()), default=1)
        rows = [
            [sum(cost(name, menu[pick % len(menu)]) for name in group) for pick in range(width)]
            for group, menu in self.menus.items()
        ]
        return np.array(rows, float).reshape(-1, width)

    def _scale(self, smallest: Mapping[str, Format]) -> _Scale:
        if self.size is not None:
            least = self.kind.nbytes(self.spec, smallest, self.dtype) + self.overhead
            return _Scale(option("size"), self.size, least, 1e6, " MB")
        assert self.bits is not None
        least = sum(self._bytes(name, format_) for name, format_ in smallest.items())
        unit = sum(math.prod(self._shapes[name]) for name in smallest) / 8
        return _Scale(option("bits"), self.bits * unit, least, unit, "")

    def _room(self, smallest: Mapping[str, Format], span: float) -> float:
        """The bytes that the target leaves beyond the smallest formats. They can take `span`."""
        asked, target, least, unit, suffix = self._scale(smallest)
        if least <= target <= (least + span) / FILLED:
            return target - least
        low, high = math.ceil(1e3 * least / unit), math.floor(1e3 * (least + span) / unit)
        message = (
            f"{asked} is {target / unit:g}{suffix}, but with these options the model takes "
            f"from {low / 1e3:.3f}{suffix} to {high / 1e3:.3f}{suffix}."
        )
        if not self.is_guess:
            raise ValueError(message)
        LOG.info("%s That is by config.json, which omits a tower's size or the dtype.", message)
        return max(target - least, 0)

    def _warn_of_spare(self, smallest: Mapping[str, Format], spare: float) -> None:
        asked, target, *_ = self._scale(smallest)
        if spare > (1 - FILLED) * target:
            LOG.warning(
                "The result takes only %d%% of %s. A layer's next scheme does not fit in the rest, "
                "and making room for it would raise the KL.",
                100 * (1 - spare / target),
                asked,
            )
