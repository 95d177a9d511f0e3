"""Joins families whose layers must end equally wide, though each chooses its own channels."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxcomp.graph.pruning.groups import Family, Groups, family_numbers, grouping_of


class Alike(NamedTuple):
    """Some families, by their numbers, whose groups are taken in rows of `width`.

    Attributes:
      stops: the only numbers of groups that a row may be left with, or None for any.
    """

    families: Sequence[int]
    width: int
    stops: tuple[int, ...] | None = None


def merged(groups: Groups, sets: Sequence[Alike], reason: str) -> Groups:
    """Makes each set one family, whose rows are like the steps of a scan. Others stay whole."""
    old = grouping_of(groups)
    family, widths = family_numbers(old), np.bincount(family_numbers(old)) // [*old.depths, 1]
    order = [np.flatnonzero(np.isin(family, each.families)) for each in sets]
    count = sum(map(len, order))
    numbers = np.full(len(old) + 1, count)
    numbers[np.concatenate([np.zeros(0, int), *order])] = np.arange(count)

    # For each old family, how many of its groups in a layer go with one of each new family's.
    shares = np.zeros((len(widths), len(sets) + 1), np.float32)
    shares[:, -1] = widths
    for place, each in enumerate(sets):
        shares[[*each.families]] = 0
        shares[[*each.families], place] = widths[[*each.families]] / each.width

    def renumbered(leaves: Mapping[str, Mapping[int, np.ndarray]]) -> dict:
        axes = {
            name: {axis: numbers[x] for axis, x in own.items() if (numbers[x] < count).any()}
            for name, own in leaves.items()
        }
        return {name: own for name, own in axes.items() if own}

    families = tuple(
        Family(tuple(name for n in each.families for name in old.families[n].layers), len(members))
        for each, members in zip(sets, order, strict=True)
    )
    grouping = dataclasses.replace(
        old,
        families=families,
        depths=tuple(len(members) // each.width for each, members in zip(sets, order, strict=True)),
        channels=tuple(min(old.channels[n] for n in each.families) for each in sets),
        cut=renumbered(old.cut),
        zeroed=renumbered(old.zeroed),
        costs=old.costs._replace(lengths=old.costs.lengths @ shares),
        stops=tuple(each.stops for each in sets),
        budgets=[],
    )
    free = {name for each in families for name in each.layers}
    held = {name: reason for each in old.families for name in each.layers if name not in free}
    return Groups(families, {**groups.left_whole, **held}, grouping)
