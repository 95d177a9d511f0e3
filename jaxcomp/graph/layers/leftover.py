"""Finds the products with a weight that are no layer, so that their work is counted too."""

from collections.abc import Collection, Iterator

from jaxcomp.graph import compat
from jaxcomp.graph.layers import matmul
from jaxcomp.graph.layers.find import Layer, Layers
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.views import View
from jaxcomp.graph.trace import Graph, Loop, Node, Value, expand, value_of, walk


def leftover_layers(graph: Graph, found: Layers, state: Collection[str]) -> dict[str, Layer]:
    """Returns those whose weight is computed, closed over, or inside a `while_loop` or a `cond`.

    Each is named after the first matrix that its weight is made from. The body of a `while_loop`
    counts once, and so does each branch of a `cond`.
    """
    names = {v: name for name, v in graph.leaves.items() if name not in state and len(v.shape) > 1}
    from_input, result = set(graph.inputs), dict[str, Layer]()

    def name_of(value: Value) -> str | None:
        is_matrix = value.constant is not None and len(value.shape) > 1
        return f"constant {list(value.shape)}" if is_matrix else names.get(value)

    for node, loops in _opened(graph.nodes, (), from_input):
        sources = loops[-1].node.inputs if node.primitive == "scan_carry" else node.inputs
        if not from_input.isdisjoint(sources):
            from_input.update(node.outputs)
        elif made_of := next(filter(None, map(name_of, node.inputs)), None):
            names |= dict.fromkeys(node.outputs, made_of)
        if node.primitive not in matmul.PRIMITIVES or node in found.products:
            continue
        for position, weight in enumerate(node.inputs[:2]):
            if (name := name_of(weight)) and node.inputs[1 - position] in from_input:
                name += " (other uses)" * (name in found.layers or name in found.lookups)
                if product := Product.of(node, position, View.whole(name, weight.shape), loops):
                    result.setdefault(name, Layer()).uses.append(product)
    return result


def _opened(
    nodes: list[Node], around: tuple[Loop, ...], from_input: set[Value]
) -> Iterator[tuple[Node, tuple[Loop, ...]]]:
    """Walks into `while_loop` and `cond` too. What a loop carries joins `from_input`."""
    for node, loops in walk(nodes, around):
        if node.primitive == "cond":
            for branch in node.params["branches"]:
                yield from _opened(expand(branch, node.inputs[1:], False)[0], loops, from_input)
        elif node.primitive == "while":
            body, first = node.params["body_jaxpr"], node.params["cond_nconsts"]
            arguments = node.inputs[first:]
            for i in range(node.params["body_nconsts"], len(arguments)):
                var = compat.open_jaxpr(body)[0].invars[i]
                if compat.open_jaxpr(body)[0].outvars[i - node.params["body_nconsts"]] is not var:
                    arguments[i] = value_of(var)
                    from_input.add(arguments[i])
            yield from _opened(expand(body, arguments, False)[0], loops, from_input)
        yield node, loops
