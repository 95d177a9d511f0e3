"""Chooses which groups to prune, given a score for each."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.groups import Groups, layer_macs
from jaxcomp.qat.schedule import whole_number


def family_numbers(groups: Groups) -> np.ndarray:
    """Returns each group's family. The spare entry has a family of its own."""
    sizes = [family.size for family in groups.families]
    return np.repeat(np.arange(len(sizes) + 1), [*sizes, 1])


def mac_share(groups: Groups, gone: jax.Array) -> jax.Array:
    """Returns the share of the model's MACs that remains without some groups."""
    return layer_macs(groups, 1.0 - gone).sum() / layer_macs(groups, jnp.ones(len(gone))).sum()


class Selector:
    """Removes the lowest-scored blocks of groups until a period's target is met.

    With a family's groups sorted by score, a block is a run whose removal leaves a width that is a
    multiple of `multiple_of`. The last block always stays.
    """

    def __init__(
        self,
        groups: Groups,
        periods: int,
        sparsity: float | None,
        macs: float | None,
        multiple: int,
    ) -> None:
        multiple = whole_number("multiple_of", multiple, 1)
        self._groups, self._family = groups, family_numbers(groups)
        sizes = np.bincount(self._family)
        blocks_behind = np.concatenate([np.arange(size)[::-1] // multiple for size in sizes])
        starts = (np.diff(blocks_behind, prepend=-1) != 0) | (
            np.diff(self._family, prepend=-1) != 0
        )
        self._block, self._removable = np.cumsum(starts) - 1, blocks_behind > 0
        self.by_macs = macs is not None

        done = np.arange(1, periods + 1)
        if macs is not None:
            if sparsity is not None:
                raise ValueError("Give either sparsity or macs, not both.")
            with jax.ensure_compile_time_eval():
                least = float(mac_share(groups, jnp.asarray(self._removable)))
            if not least <= macs <= 1:
                raise ValueError(
                    f"macs={macs} cannot be reached. This model can keep from "
                    f"{math.ceil(1000 * least) / 1000} to 1 of its MACs.\n{groups}"
                )
            self._limits: np.ndarray = macs ** (done / periods)
        else:
            sparsity = 0.5 if sparsity is None else sparsity
            most = self._removable.sum() / max(len(groups), 1)
            count = math.floor(len(groups) * sparsity + 1e-9) if 0 <= sparsity < 1 else math.inf
            if count > self._removable.sum() or (sparsity > 0 and not len(groups)):
                raise ValueError(
                    f"sparsity={sparsity} cannot be reached. Each family keeps {multiple} or more"
                    f", so this model allows 0 to {math.floor(1000 * most) / 1000}.\n{groups}"
                )
            self._limits = len(groups) - count * done // periods

    def _size(self, gone: jax.Array) -> jax.Array:
        return mac_share(self._groups, gone) if self.by_macs else len(self._groups) - gone.sum()

    def choose(self, score: jax.Array, pruned: jax.Array, period: jax.Array) -> jax.Array:
        """Returns the groups to fade in this period. Scores are not negative."""
        score = jnp.where(pruned, -1, jnp.clip(jnp.nan_to_num(score), 0, 1e30))
        order = jnp.lexsort((score, self._family))
        blocks = int(self._block[-1]) + 1
        ranked = jnp.where(self._removable, score[order], jnp.inf)
        # The mean is clamped so that rounding cannot put a block ahead of an earlier one.
        means = jnp.clip(
            jax.ops.segment_sum(ranked, self._block, blocks) / np.bincount(self._block),
            jax.ops.segment_min(ranked, self._block, blocks),
            jax.ops.segment_max(ranked, self._block, blocks),
        )
        rank = jnp.argsort(jnp.argsort(means))[self._block]
        rank = jnp.zeros_like(rank).at[order].set(jnp.where(self._removable, rank, blocks))
        limit = jnp.asarray(self._limits)[period]

        def bisect(_: jax.Array, span: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            low, high = span
            middle = (low + high) // 2
            enough = self._size(pruned | (rank < middle)) <= limit
            return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

        span = (jnp.int32(0), jnp.int32(blocks))
        _, count = jax.lax.fori_loop(0, blocks.bit_length() + 1, bisect, span)
        return (rank < count) & ~pruned
