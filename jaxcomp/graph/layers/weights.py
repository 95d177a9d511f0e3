"""Reads each layer's weight as matrices in one layout, which is how it is solved and packed."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jaxcomp.graph.layers.find import Layer, find_layers
from jaxcomp.graph.layers.matmul import Layout, Product
from jaxcomp.graph.trace import Graph, Loop, Node


@dataclasses.dataclass(frozen=True)
class Weights:
    """Where a graph multiplies by its parameters.

    Attributes:
      products: by node, in the order they run: those that fit their leaf's layout.
      shared: the leaves that something else reads too, such as a lookup or a product that sums over
        other axes. Those readers get the dequantized leaf.
      unfitted: a product of each leaf that has none that fits, as when a reshape mixes its inputs
        with its outputs. It gives only the layout, so the leaf is shared, and has no statistics.
      tables: the same for each embedding table that is no layer's weight: one of its lookups.
      reasons: why each matrix that is no layer's weight is not.
      biases: those of them that are added to activations, or scale them.
    """

    products: dict[Node, Product]
    shared: set[str]
    unfitted: dict[str, Product]
    tables: dict[str, Product]
    reasons: dict[str, str]
    biases: set[str]

    @functools.cached_property
    def loops(self) -> dict[Node, Loop]:
        """The scans that hold any of the products."""
        return {loop.node: loop for product in self.products.values() for loop in product.loops}

    def by_leaf(self) -> dict[str, Product]:
        """The first product of each weight."""
        first: dict[str, Product] = {}
        for product in self.products.values():
            first.setdefault(product.view.leaf, product)
        return self.tables | first | self.unfitted

    def uses(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yields the leaf and the layer of it, for each time that a product runs."""
        for product in self.products.values():
            loops = product.loops
            for positions in itertools.product(*(range(loop.length) for loop in loops)):
                yield product.view.leaf, product.index(dict(zip(loops, positions, strict=True)))


def find_weights(graph: Graph, state: frozenset[str] = frozenset()) -> Weights:
    """Returns the layers that `find_layers` does, each with a layout."""
    found = find_layers(graph, state)
    fitted: dict[Node, Product] = {}
    shared, unfitted = set(found.lookups), {}
    for name, layer in found.layers.items():
        layout = _layout(layer)
        fitting = {use.node: use.within(layout) for use in layer.uses if use.fits(layout)}
        fitted |= fitting
        if layer.shared or len(fitting) < len(layer.uses):
            shared.add(name)
        if not fitting:
            unfitted[name] = layer.uses[0].within(layout)
    return Weights(
        products={node: fitted[node] for node in found.products if node in fitted},
        shared=shared,
        unfitted=unfitted,
        tables={name: x.uses[0].within(_layout(x)) for name, x in found.lookups.items()},
        reasons=found.reasons,
        biases=found.pointwise - found.layers.keys(),
    )


def _layout(layer: Layer) -> Layout:
    """The first product's layout, widened for later ones that agree with it."""
    layouts = [use.layout for use in layer.uses if use.is_matrix]
    if not layouts:
        *summed, last = range(len(layer.uses[0].view.leaf_shape))
        return Layout(stacked=(), outputs=(last,), summed=tuple(summed), groups=0)
    layout = layouts[0]
    for other in layouts[1:]:
        layout = layout.joined(other) or layout
    return layout
