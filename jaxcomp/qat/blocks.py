"""Puts groups in the order that they would be pruned, given a score for each."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.pruning.groups import Grouping
from jaxcomp.numerics.counts import whole_number


class Blocks:
    """Bundles groups into blocks that are pruned whole, so that widths stay multiples of a number.

    Each family's groups are sorted by score, lowest first, and cut into blocks. Ten channels with
    `multiple=4` give blocks of 2, 4 and 4, so the layer can end with 10, 8 or 4. The last block is
    never pruned. In a scan, a block holds those places of every step, which keeps steps equal.
    Where the groups have `stops`, blocks end only at those.

    Args:
      groups: those of the model.
      multiple: what the channels that a pruned layer keeps must be a multiple of.
      cap: the largest share of its channels that a layer may lose. Blocks beyond it stay.

    Attributes:
      removable: [groups + 1] booleans, one choice of groups that prunes as much as is allowed.
      runs: by family, the most groups that a block takes from one layer.
      ends: by family, the numbers of groups that a layer can end with.
    """

    def __init__(self, groups: Grouping, multiple: int, cap: float) -> None:
        multiple = whole_number("multiple_of", multiple, 1)
        if not 0 <= cap <= 1:
            raise ValueError(f"max_pruned is a share of a layer, from 0 to 1, not {cap}.")
        rows: list[np.ndarray] = []  # The block at each place, for each step of each family.
        allowed: list[bool] = []
        families: list[int] = []
        self.runs: list[int] = []
        self.ends: list[np.ndarray] = []
        limits = dict(enumerate(groups.stops))
        sizes = [family.size for family in groups.families]
        layout = zip([*sizes, 1], [*groups.depths, 1], [*groups.channels, 1], strict=True)
        for family, (size, depth, channels) in enumerate(layout):
            width, run = size // depth, multiple // math.gcd(multiple, channels)
            stops = limits.get(family) or range(width)
            left = np.array(sorted({0, *(n for n in stops if n < width and n % run == 0)}))
            left = left[::-1]
            counts = -np.diff(left, prepend=width)
            self.runs.append(int(counts[:-1].max(initial=run)))
            self.ends.append(np.append(width, left[:-1]))
            rows += [len(allowed) + np.repeat(np.arange(len(left)), counts)] * depth
            allowed += list((left > 0) & (width - left <= cap * width + 1e-9))
            families += [family] * len(left)
        self._row = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        self._block, self._allowed = np.concatenate(rows), np.array(allowed)
        self._family = np.array(families)
        self.removable = self._allowed[self._block]

    def __len__(self) -> int:
        return len(self._allowed)

    def price(self, score: jax.Array, pruned: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each group's block, and each block's mean score, which is infinite if it stays.

        Scores are not negative. Within a family, no block has a lower price than an earlier one.
        """
        score = jnp.where(pruned, -1, jnp.clip(jnp.nan_to_num(score), 0, 1e30))
        order = jnp.lexsort((score, self._row))
        means = jax.ops.segment_sum(score[order], self._block, len(self)) / np.bincount(self._block)

        # Rounding can put equal means out of order.
        means = means[jnp.lexsort((means, self._family))]
        block = jnp.zeros(len(order), jnp.int32).at[order].set(self._block)
        return block, jnp.where(self._allowed, means, jnp.inf)
