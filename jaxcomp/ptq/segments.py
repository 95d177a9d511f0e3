"""Cuts a jaxpr before each layer that is to be quantized, and compiles the pieces between cuts."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import jax

from jaxcomp.graph import pointwise, trace
from jaxcomp.graph.evaluate import Run, run_nodes
from jaxcomp.graph.layers import matmul
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.weights import Weights
from jaxcomp.graph.trace import Graph, Loop, Node, Value
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.ptq import compiling, marking, sharding


class Operand(NamedTuple):
    """What a product multiplies by: its weight, laid out for it, and what it does to its input."""

    weight: jax.Array
    rounding: InputRounding | None


class Segment(NamedTuple):
    """A compiled `function(*reads)` that returns `writes`. A product is read as its `Operand`."""

    function: Callable[..., list[jax.Array]]
    reads: list[Value | Product]
    writes: list[Value]


@dataclasses.dataclass(frozen=True, eq=False)
class Readers:
    """The layers that read one tensor, such as q, k and v. They share its statistics.

    Attributes:
      products: one for each layer.
      data: the first one's operands other than its weight and, if there is padding, its mask.
      layout: equal for all readers that find their tokens in the same way.
      shard_axes: for tensor parallelism, the axis of each weight that the devices share out.
    """

    products: list[Product]
    data: list[Value]
    layout: Hashable
    shard_axes: list[int | None]


class Scan(NamedTuple):
    """A scan that holds some of the layers, and the pieces of its body."""

    loop: Loop
    pieces: "list[Piece]"


Piece = Segment | Readers | Scan


@dataclasses.dataclass(frozen=True)
class Cutter:
    """Cuts before the products of the leaves `chosen`.

    Attributes:
      share: whether layers that read one tensor share a cut.
      tensor_parallel: whether the segments decide how all is sharded. That takes dense layers or
        `routed_matmul`s, and activations that lead with the batch.
    """

    weights: Weights
    chosen: Collection[str]
    share: bool
    tensor_parallel: bool

    def cut(self, body: Graph | Loop, outputs: list[Value]) -> list[Piece]:
        """Returns the pieces in the order they run, without nodes whose results go unread."""
        nodes = list(trace.operations(body.nodes))
        cuts = self._readers(nodes)
        products = {product.node: product for each in cuts.values() for product in each.products}
        axes = {
            product: axis
            for each in cuts.values()
            for product, axis in zip(each.products, each.shard_axes, strict=True)
        }
        # From the end backwards, so that it is known what is still to be read.
        pieces: list[Piece] = []
        live, pending = set(outputs), list[Node]()

        def close_segment() -> None:
            if segment := self._segment(pending[::-1], live, products, axes):
                pieces.append(segment)
                live.update(value for value in segment.reads if isinstance(value, Value))
            pending.clear()

        for node in reversed(nodes):
            if node.primitive == "scan" and any(self._product(n) for n, _ in trace.walk([node])):
                close_segment()
                pieces.append(Scan(node.loop, self.cut(node.loop, node.loop.outputs)))
                live.update(node.inputs)
                continue
            pending.append(node)
            if node in cuts:
                close_segment()
                pieces.append(cuts[node])
                live.update(cuts[node].data)
        close_segment()
        return pieces[::-1]

    def _product(self, node: Node) -> Product | None:
        product = self.weights.products.get(node)
        return product if product is not None and product.view.leaf in self.chosen else None

    def _readers(self, nodes: list[Node]) -> dict[Node, Readers]:
        """Groups the products that see the same tokens, under the node of the first."""
        sources: dict[Value, Hashable] = {}  # Each layer may cast the same tensor for itself.
        groups: dict[Hashable, list[Product]] = {}
        for node in nodes:
            if node.primitive in pointwise.IDENTITIES:
                before, after = node.inputs[0], node.outputs[0]
                source = sources.get(before, before)
                sources[after] = source if before.dtype == after.dtype else (source, after.dtype)
            elif product := self._product(node):
                data = tuple(sources.get(value, value) for value in product.data)
                groups.setdefault((data, self._layout(product)), []).append(product)
        masks, result = dict(marking.marks(nodes)), {}
        for first, *others in groups.values():
            mask = [masks[first.node]] if first.node in masks else []
            axes = [
                sharding.megatron_axis(each, bool(others)) if self.tensor_parallel else None
                for each in (first, *others)
            ]
            readers = Readers([first, *others], first.data + mask, self._layout(first), axes)
            result[first.node] = readers
        return result

    def _layout(self, product: Product) -> Hashable:
        if not self.share:
            return product
        if product.node.primitive == matmul.DENSE:
            layout: Any = [product.input_axes(axes) for axes in (product.stacked, product.summed)]
        elif product.node.primitive == matmul.ROUTED:
            layout = product.shares_tokens
        else:
            window = [product.weight.shape[axis] for axis in product.summed]
            layout = product.node.params, product.summed, window
        return product.node.primitive, product.shape[::2], product.piece_inputs, str(layout)

    def _segment(
        self,
        nodes: list[Node],
        live: Collection[Value],
        products: dict[Node, Product],
        axes: dict[Product, int | None],
    ) -> Segment | None:
        """Compiles those of the nodes that the `live` values depend on, if there are any."""
        writes = [value for node in nodes for value in node.outputs if value in live]
        needed, kept = dict.fromkeys(writes), list[Node]()
        for node in reversed(nodes):
            if any(value in needed for value in node.outputs):
                kept.insert(0, node)
                needed |= dict.fromkeys(products[node].data if node in products else node.inputs)
        if not kept:
            return None
        made = {value for node in kept for value in node.outputs}
        values = [value for value in needed if value not in made and value.constant is None]
        used = [products[node] for node in kept if node in products]

        @compiling.jit
        def segment(*reads: Any) -> list[jax.Array]:
            arrays, operands = reads[: len(values)], reads[len(values) :]
            hooks = {
                product.node: functools.partial(_multiply, product, operand, axes[product])
                for product, operand in zip(used, operands, strict=True)
            }
            inputs = [*values, *(product.weight for product in used)]
            arguments = [*arrays, *(operand.weight for operand in operands)]
            results = run_nodes(kept, inputs, writes, arguments, hooks)
            return [*map(sharding.shard, results)] if self.tensor_parallel else results

        return Segment(segment, [*values, *used], writes)


def _multiply(
    product: Product, operand: Operand, shard_axis: int | None, run: Run, operands: list[Any]
) -> list[Any]:
    def multiply(x: jax.Array) -> jax.Array:
        operands[product.position], operands[1 - product.position] = operand.weight, x
        return run(operands)[0]

    x = operands[1 - product.position]
    if operand.rounding is not None:
        x = product.map_tokens(operand.rounding, x)
    if shard_axis is None:
        return [multiply(x)]
    if product.is_routed:
        return [sharding.expert_product(x, operand.weight, *operands[2:])]
    return [sharding.megatron_product(product, shard_axis, multiply, x)]
