"""Shards a model over devices and hosts, as stacks of equal blocks."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxcomp.graph.paths import PyTree

HOSTS, LOCAL = EVERY = "hosts", "devices"
# The keys of a model under which there is a list of stacks.
STACKED = "layers", "tuned"


@dataclasses.dataclass(frozen=True)
class Devices:
    """All devices share out a batch, and those along `axes` share out each matrix."""

    mesh: Mesh
    axes: tuple[str, ...]

    @classmethod
    def of(cls, devices: Sequence[jax.Device], hosts: int, whole_on_each_host: bool) -> "Devices":
        mesh = Mesh(np.array(devices).reshape(hosts, -1), EVERY)
        return cls(mesh, (LOCAL,) if whole_on_each_host else EVERY)

    @property
    def shards(self) -> int:
        return int(np.prod([self.mesh.shape[axis] for axis in self.axes]))

    def spec(self, shape: tuple[int, ...], stacked: bool) -> jax.P:
        """Splits the first axis of a matrix that the devices divide. A vector stays whole."""
        axes = range(stacked, len(shape)) if len(shape) - stacked > 1 else ()
        axis = next((axis for axis in axes if shape[axis] % self.shards == 0), None)
        return jax.P() if axis is None else jax.P(*[None] * axis, self.axes)

    def specs(self, model: dict[str, Any]) -> dict[str, Any]:
        return {
            key: jax.tree.map(lambda x, key=key: self.spec(x.shape, key in STACKED), part)
            for key, part in model.items()
        }

    def shardings(self, model: dict[str, Any]) -> dict[str, Any]:
        return jax.tree.map(self.sharding, self.specs(model))

    def sharding(self, spec: jax.P) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def put(self, tree: PyTree, dtype: Any = None) -> PyTree:
        """Shards arrays that every host has whole. Given a `dtype`, it also casts them."""

        def one(x: Any) -> jax.Array:
            x = np.asarray(x)
            placed = self.sharding(self.spec(x.shape, False))
            return jax.make_array_from_callback(
                x.shape, placed, lambda at: np.asarray(x[at], dtype)
            )

        return jax.tree.map(one, tree)

    def rows(self, whole: np.ndarray) -> jax.Array:
        """Shards a batch that every host has whole."""
        return jax.make_array_from_callback(
            whole.shape, self.sharding(jax.P(EVERY)), whole.__getitem__
        )

    def stack(self, count: int, parts: Iterable[PyTree]) -> PyTree:
        """Stacks this many trees. If they come one by one, none is in memory twice."""
        stacked = None
        for place, part in enumerate(parts):
            if stacked is None:
                stacked = jax.tree.map(lambda x: self._zeros((count, *x.shape), x.dtype), part)
            stacked = jax.block_until_ready(_written(stacked, part, place))
        return stacked

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jnp.zeros(shape, dtype, device=self.sharding(self.spec(shape, True)))

    def unstack(self, stacks: Iterable[PyTree], change: Callable[[PyTree], PyTree]) -> list[PyTree]:
        """Returns what `change` makes of each block, sharded."""

        @jax.jit
        def one(stack: PyTree, place: jax.Array) -> PyTree:
            part = change(jax.tree.map(lambda x: x[place], stack))
            placed = jax.tree.map(lambda x: self.sharding(self.spec(x.shape, False)), part)
            return jax.lax.with_sharding_constraint(part, placed)

        return [
            jax.block_until_ready(one(stack, place))
            for stack in stacks
            for place in range(len(jax.tree.leaves(stack)[0]))
        ]


@jax.jit(donate_argnums=0)
def _written(stacked: PyTree, part: PyTree, place: int) -> PyTree:
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, place, 0), stacked, part
    )


def runs(kinds: Sequence[Hashable]) -> list[range]:
    """Cuts the numbers of some blocks into runs of one kind, each of which becomes a stack."""
    ends = [*itertools.accumulate(len([*same]) for _, same in itertools.groupby(kinds))]
    return [range(*pair) for pair in itertools.pairwise([0, *ends])]
