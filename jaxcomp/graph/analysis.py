"""Finds what a call of a shrunk model has lost, and refuses a call that needs it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxcomp.graph.layers.find import Layer, Layers, find_layers
from jaxcomp.graph.pruning import propagate
from jaxcomp.graph.pruning.narrow import Kept
from jaxcomp.graph.pruning.union_find import Components
from jaxcomp.graph.trace import Graph, Value

Masks = Mapping[str, Mapping[int, np.ndarray]]  # by leaf and axis, over its original indices


class UnsupportedCall(ValueError):
    """The compressed model cannot make a call that the original could."""


class Analysis(NamedTuple):
    """What tracing shows of the model at its original width.

    Attributes:
      graph: the traced call.
      found: its layers.
      components: the sets of indices that can only be deleted together.
      deleted: for each component, whether `shrink` has removed it.
    """

    graph: Graph
    found: Layers
    components: Components
    deleted: np.ndarray

    @property
    def layers(self) -> dict[str, Layer]:
        return self.found.layers

    @property
    def not_layers(self) -> dict[str, str]:
        """Why each other matrix is not a layer or an embedding. Biases are left out."""
        return {n: why for n, why in self.found.reasons.items() if n not in self.found.vectors}

    def kept(self) -> Kept:
        """Returns the indices that are left on each narrowed axis of each value."""
        kept: dict[Value, dict[int, np.ndarray]] = {}
        for value, axes in self.components.labels.items():
            for axis, labels in enumerate(axes):
                if self.deleted[labels].any():
                    kept.setdefault(value, {})[axis] = np.flatnonzero(~self.deleted[labels])
        return kept

    def remaining(self, value: Value, axis: int) -> np.ndarray:
        """Returns the component of each index that an axis still has."""
        labels = self.components.labels[value][axis]
        return labels[~self.deleted[labels]]


def analysed(
    graph: Graph, state: frozenset[str], masks: Masks
) -> tuple[Analysis, dict[str, dict[int, np.ndarray]]]:
    """Takes a graph at its original width. The masks returned are of state that the call cuts."""
    found = find_layers(graph, state)
    components = propagate.follow(graph, found.layers, state)
    deleted = np.zeros(len(components.reasons), bool)
    for name, axes in masks.items():
        for axis, mask in axes.items():
            labels = components.labels[graph.leaves[name]][axis][~mask]
            if reason := max(components.reasons[labels]):
                raise UnsupportedCall(
                    f"{name} was shrunk, but this call needs it whole: {reason}. Give "
                    "find_groups this call too, as a jaxcomp.Call."
                )
            deleted[labels] = True
    cut: dict[str, dict[int, np.ndarray]] = {}
    for name, leaf in graph.leaves.items():
        for axis, labels in enumerate(components.labels[leaf]):
            if not (deleted[labels] & masks.get(name, {}).get(axis, True)).any():
                continue
            if propagate.is_zeroed(name, axis, found.layers, state):
                raise UnsupportedCall(
                    f"In this call {name} writes to channels that were removed. The calls that "
                    "find_groups traced must use every layer."
                )
            if axis in masks.get(name, {}):
                raise UnsupportedCall(
                    f"{name} still has channels that this call has lost. Give find_groups this "
                    "call too or, if that is a cache, make it again."
                )
            if name in state:
                cut.setdefault(name, dict(masks.get(name, {})))[axis] = ~deleted[labels]
    return Analysis(graph, found, components, deleted), cut


def check_steps(analysis: Analysis, by_step: Masks, caches: Collection[str]) -> None:
    """Checks that nothing in this call would have to be cut in another way for each step."""
    graph, components = analysis.graph, analysis.components
    fixed = components.placed.copy()
    for name, leaf in graph.leaves.items():
        is_cache = name in caches  # Each step fills its own.
        for axis, labels in enumerate(() if is_cache else components.labels[leaf]):
            fixed[labels] |= axis not in by_step.get(name, {})
    for name in by_step.keys() & graph.leaves.keys():
        for axis, mask in by_step[name].items():
            if fixed[components.labels[graph.leaves[name]][axis][mask]].any():
                raise UnsupportedCall(
                    f"Each step of a scan kept other channels of {name}, and this call meets "
                    "them with a constant, an output or a weight that was not cut to match. "
                    "Give find_groups this call."
                )
