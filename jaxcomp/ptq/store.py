"""Activations that can wait somewhere other than on the device."""

from collections.abc import Callable
from typing import Any, Protocol

import jax


class Stored(Protocol):
    def load(self) -> jax.Array: ...


Store = Callable[[jax.Array], Stored]


class Held:
    """An array that is on the device from `get` until `rest`. It is stored only once."""

    def __init__(
        self, like: Any, *, array: jax.Array | None = None, stored: Stored | None = None
    ) -> None:
        self.like = jax.ShapeDtypeStruct(like.shape, like.dtype)
        self._array = array
        self.stored: Any = stored

    def get(self) -> jax.Array:
        if self._array is None:
            self._array = self.stored.load()
        return self._array

    def rest(self, store: Store) -> None:
        if self.stored is None:
            self.stored = store(self.get())
        self._array = None


def fetch(value: Any) -> Any:
    return value.get() if isinstance(value, Held) else value
