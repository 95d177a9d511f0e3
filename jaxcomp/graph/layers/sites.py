"""Places hooks that must know which layer of a stack is running."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxcomp.graph import trace
from jaxcomp.graph.evaluate import NodeHook, Run
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.trace import Graph, Loop, Node

Counters = Mapping[Loop, jax.Array]  # the step that each enclosing scan is at
Site = Callable[[Counters], NodeHook]


def hooks(graph: Graph, *sites: Mapping[Product, Site]) -> dict[Node, NodeHook]:
    """Returns a hook for each product, or for the scan that holds it. Earlier sites run first."""
    by_node: dict[Node, list[Site]] = {}
    loops = {loop.node for each in sites for product in each for loop in product.loops}
    for product, site in (pair for each in sites for pair in each.items()):
        by_node.setdefault(product.node, []).append(site)

    def within(nodes: list[Node], counters: Counters) -> dict[Node, NodeHook]:
        return {
            node: functools.partial(scan if node in loops else at, node, counters)
            for node in trace.operations(nodes)
            if node in loops or node in by_node
        }

    def at(node: Node, counters: Counters, run: Run, operands: list[Any]) -> Any:
        for site in reversed(by_node[node]):
            run = functools.partial(site(counters), run)
        return run(operands)

    def scan(node: Node, counters: Counters, run: Run, operands: list[Any]) -> Any:
        return run(operands, lambda step: within(node.loop.nodes, {**counters, node.loop: step}))

    return within(graph.nodes, {})
