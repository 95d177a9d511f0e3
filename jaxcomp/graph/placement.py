"""Shards an array as the one that it was made from is."""

from collections.abc import Sequence
from typing import Any

import jax


def sharding_like(
    source: Any, shape: Sequence[int], axes: Sequence[Sequence[int]] | None = None
) -> jax.NamedSharding | None:
    """Returns the sharding for an array that is made from `source`, or None if that has no mesh.

    Each axis is split as the `axes` of `source` that it stands for are, by default the one in its
    place. A mesh axis that does not divide its length goes to the first axis that it does divide.
    """
    sharding = getattr(source, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return None
    old = [*sharding.spec, *[None] * source.ndim]
    new: list[tuple[Any, ...]] = [()] * len(shape)
    left, waiting = list(shape), []

    def split(axis: int, name: Any) -> bool:
        if left[axis] % (size := sharding.mesh.shape[name]):
            return False
        left[axis] //= size
        new[axis] += (name,)
        return True

    for axis, own in enumerate(axes or [[i] for i in range(len(shape))]):
        waiting += [n for n in jax.tree.leaves([old[i] for i in own]) if not split(axis, n)]
    for name in waiting:
        any(split(axis, name) for axis in range(len(shape)))
    return sharding.update(spec=jax.P(*(names or None for names in new)))
