"""Where the activations of all batches wait while a layer is solved."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, Protocol

import jax

# "kept" is a copy of the quantized model's inputs, for work after the engine's.
Stream = Literal["quantized", "float", "kept"]
QUANTIZED: tuple[Stream, ...] = ("quantized",)
BOTH: tuple[Stream, ...] = ("quantized", "float")


class Address(NamedTuple):
    """One batch in one of the two models: the one quantized so far, or the float one."""

    batch: int
    stream: Stream


class ActivationStore(Protocol):
    """Owns the arrays of each address, by slot. Before and after a model, slot i is its array i."""

    def prefetch(self, address: Address, slots: Collection[int]) -> None:
        """Says that these will be loaded next."""

    def load(self, address: Address, slots: Collection[int]) -> dict[int, jax.Array]:
        """Returns these on the device."""

    def save(
        self, address: Address, arrays: Mapping[int, jax.Array], keep: Collection[int] = ()
    ) -> None:
        """Adds arrays, without waiting for them, and frees the earlier ones but for `keep`."""


class DeviceStore:
    """The `ActivationStore` that leaves every array where it is."""

    def __init__(self) -> None:
        self._arrays: dict[Address, dict[int, jax.Array]] = {}

    def prefetch(self, address: Address, slots: Collection[int]) -> None:
        pass

    def load(self, address: Address, slots: Collection[int]) -> dict[int, jax.Array]:
        return {slot: self._arrays[address][slot] for slot in slots}

    def save(
        self, address: Address, arrays: Mapping[int, jax.Array], keep: Collection[int] = ()
    ) -> None:
        earlier = self._arrays.get(address, {})
        self._arrays[address] = {s: x for s, x in earlier.items() if s in keep} | dict(arrays)
