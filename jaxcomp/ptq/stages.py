"""Cuts a traced model into compiled segments, with a stop before each layer to be quantized.

A batch that waits at a stop keeps only the values that later segments read. So all batches can be
taken through the model side by side, and each operation runs once for each of them.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Generator, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.graph import pointwise, trace
from jaxcomp.graph.evaluate import run_nodes
from jaxcomp.graph.layers import matmul
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.weights import Weights
from jaxcomp.graph.trace import Graph, Loop, Node, Value
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.ptq import marking, sharding, statistics, store

# A leaf, and which layer of it if it is a stack.
Key = tuple[str, tuple[int, ...]]
# For each product of a stop: its weight operand, and what to do to its input.
Reply = Sequence[tuple[jax.Array, InputRounding | None]]
# Arrays by the values that they are, and replies by the products that they are for.
_Scope = dict[Value | Product, Any]


class Stop(NamedTuple):
    """A batch that waits for the weights of the layers that read one tensor.

    Attributes:
      products: those layers.
      keys: their names.
      data: the first one's operands, other than its weight, and then its mark if it has one.
      add: `statistics.add` for them, compiled.
      operands: lays each one's stack of matrices out as its weight operand.
      last: whether the model ends without another stop.
    """

    products: list[Product]
    keys: list[Key]
    data: list[Any]
    add: Callable[..., statistics.Statistics]
    operands: Callable[[list[list[jax.Array]]], list[jax.Array]]
    last: bool


Running = Generator[Stop, Reply, list[Any]]


@dataclasses.dataclass
class _Step:
    reads: list[Value | Product]
    writes: list[Value | Product]
    # Maps the arrays read to those written, given the position of each enclosing loop.
    run: Callable[[list[Any], dict[Loop, int]], Running]
    keeps: frozenset[Value | Product] = frozenset()
    is_stop: bool = False


class Program:
    """Runs some nodes, and stops before each product with one of the leaves `chosen`.

    Products with a leaf in `alone` never share a stop. With `tensor_parallel`, the program itself
    decides how all is sharded, which takes dense layers and activations that lead with the batch.
    """

    def __init__(
        self,
        body: Graph | Loop,
        weights: Weights,
        chosen: Collection[str],
        alone: Collection[str],
        tensor_parallel: bool = False,
    ) -> None:
        self._inputs = (
            body.inputs if isinstance(body, Loop) else [*body.leaves.values(), *body.inputs]
        )
        self._outputs = body.outputs
        nodes = list(trace.operations(body.nodes))
        self._products = {
            node: product
            for node in nodes
            if (product := weights.products.get(node)) and product.view.leaf in chosen
        }
        self._marks = dict(marking.marks(nodes))
        stops = _readers(nodes, list(self._products.values()), alone)
        # As in Megatron, layers that share an input are split by outputs, and a lone one by inputs.
        self._splits = {
            product: (product.outputs if group[1:] else product.summed)[0]
            for group in stops.values()
            for product in group
            if tensor_parallel
        }
        last = not isinstance(body, Loop)

        # From the end backwards, so that it is known what is still to be read.
        self._steps: list[_Step] = []
        live: dict[Value | Product, None] = dict.fromkeys(body.outputs)
        pending: list[Node] = []
        for node in reversed(nodes):
            if node in weights.loops:
                loop = weights.loops[node]
                run = functools.partial(_iterate, loop, Program(loop, weights, chosen, alone))
                self._prepend(self._segment(pending, live), live)
                self._prepend(_Step([*node.inputs], [*node.outputs], run), live)
                pending, last = [], False
                continue
            pending.insert(0, node)
            if node in stops:
                self._prepend(self._segment(pending, live), live)
                self._prepend(self._stop(stops[node], last), live)
                pending, last = [], False
        self._prepend(self._segment(pending, live), live)

    def run(
        self,
        arguments: list[Any],
        counters: dict[Loop, int],
        hold: Callable[[Any], Any] = lambda array: array,
    ) -> Running:
        """Returns the outputs. It empties `arguments`, so that they can be freed on the way.

        Arguments may be `Held`, and `hold` may wrap what is computed likewise.
        """
        scope: _Scope = dict(zip(self._inputs, arguments, strict=True))
        arguments.clear()
        for step in self._steps:
            running = step.run([_read(scope, key) for key in step.reads], counters)
            scope = {key: array for key, array in scope.items() if key in step.keeps}
            scope.update(
                (key, array if step.is_stop else hold(array))
                for key, array in zip(step.writes, (yield from running), strict=True)
                if key in step.keeps
            )
        return [_read(scope, value) for value in self._outputs]

    def _prepend(self, step: _Step | None, live: dict[Value | Product, None]) -> None:
        if step is not None:
            step.keeps = frozenset(live)
            self._steps.insert(0, step)
            for key in step.writes:
                live.pop(key, None)
            live.update(dict.fromkeys(step.reads))

    def _segment(self, nodes: list[Node], live: Collection[Value | Product]) -> _Step | None:
        """Compiles those of the nodes whose results are read later."""
        writes = [value for node in nodes for value in node.outputs if value in live]
        needed, kept = dict.fromkeys(writes), list[Node]()
        for node in reversed(nodes):
            if any(value in needed for value in node.outputs):
                kept.insert(0, node)
                product = self._products.get(node)
                needed |= dict.fromkeys(product.data if product else node.inputs)
        if not kept:
            return None
        made = {value for node in kept for value in node.outputs}
        values = [value for value in needed if value not in made and value.constant is None]
        replied = [self._products[node] for node in kept if node in self._products]

        @jax.jit
        def segment(arrays: list[Any], replies: Reply) -> list[Any]:
            hooks = {
                product.node: functools.partial(self._multiply, product, *reply)
                for product, reply in zip(replied, replies, strict=True)
            }
            inputs = [*values, *(product.weight for product in replied)]
            results = run_nodes(kept, inputs, writes, [*arrays, *(w for w, _ in replies)], hooks)
            return [*map(sharding.split, results)] if self._splits else results

        def run(arrays: list[Any], _: dict[Loop, int]) -> Running:
            yield from ()
            return segment([*map(store.fetch, arrays[: len(values)])], arrays[len(values) :])

        return _Step([*values, *replied], [*writes], run)

    def _multiply(
        self,
        product: Product,
        weight: jax.Array,
        rounding: InputRounding | None,
        run: Callable[[list[Any]], list[Any]],
        operands: list[Any],
    ) -> list[Any]:
        operands[product.position], other = weight, 1 - product.position
        if rounding is not None:
            operands[other] = product.map_tokens(rounding, operands[other])
        if (axis := self._splits.get(product)) is None:
            return run(operands)
        # The tokens go to the weights, and come back. Wide outputs come back once they are merged.
        x, (_, outputs, inputs) = sharding.split(operands[other]), product.shape
        operands[other] = sharding.split(x, -1) if axis in product.summed else sharding.whole(x)
        (y,) = run(operands)
        return [sharding.split(y, -1 if outputs > 2 * inputs else 0)]

    def _stop(self, group: list[Product], last: bool) -> _Step:
        add = jax.jit(functools.partial(statistics.add, group[0]), donate_argnums=0)

        @jax.jit
        def operands(stacks: list[list[jax.Array]]) -> list[jax.Array]:
            laid = {p: p.operand(jnp.stack(stack)) for p, stack in zip(group, stacks, strict=True)}
            return [
                sharding.split(w, self._splits[p]) if self._splits else w for p, w in laid.items()
            ]

        def run(data: list[Any], counters: dict[Loop, int]) -> Running:
            keys = [(product.view.leaf, product.index(counters)) for product in group]
            return list((yield Stop(group, keys, data, add, operands, last)))

        mark = self._marks.get(group[0].node)
        return _Step([*group[0].data, *([mark] if mark else [])], [*group], run, is_stop=True)


def _read(scope: _Scope, key: Value | Product) -> Any:
    return key.constant if isinstance(key, Value) and key.constant is not None else scope[key]


def _readers(
    nodes: list[Node], found: list[Product], alone: Collection[str]
) -> dict[Node, list[Product]]:
    """Groups the products that see the same tokens, under the node of the first."""
    # Each of several layers may cast the same tensor for itself.
    sources: dict[Value, Hashable] = {}
    for node in nodes:
        if node.primitive in pointwise.IDENTITIES:
            before, after = node.inputs[0], node.outputs[0]
            source = sources.get(before, before)
            sources[after] = source if before.dtype == after.dtype else (source, after.dtype)

    def tokens_of(product: Product) -> Hashable:
        if product.view.leaf in alone:
            return product
        if product.node.primitive == matmul.DENSE:
            layout: Any = [product.input_axes(axes) for axes in (product.stacked, product.summed)]
        else:
            window = [product.weight.shape[axis] for axis in product.summed]
            layout = product.node.params, product.summed, window
        data = tuple(sources.get(value, value) for value in product.data)
        return data, product.node.primitive, product.shape[::2], str(layout)

    groups: dict[Hashable, list[Product]] = {}
    for product in found:
        groups.setdefault(tokens_of(product), []).append(product)
    return {group[0].node: group for group in groups.values()}


def _iterate(loop: Loop, body: Program, operands: list[Any], counters: dict[Loop, int]) -> Running:
    """Runs a scan one step at a time, so that each of its layers sees the last one quantized."""
    constants, carry, sliced = loop.split([*map(store.fetch, operands)])
    size, direction = len(carry), -1 if loop.reverse else 1
    steps = []
    for position in range(loop.length)[::direction]:
        arguments = [*constants, *carry, *_take(sliced, position)]
        results = yield from body.run(arguments, counters | {loop: position})
        carry = results[:size]
        steps.append(results[size:])
    return [*carry, *(jnp.stack(parts[::direction]) for parts in zip(*steps, strict=True))]


@jax.jit
def _take(arrays: list[jax.Array], position: int) -> list[jax.Array]:
    return [array[position] for array in arrays]
