"""Walks a traced graph, and writes each operation by its rule or works it out if it is constant."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcomp.checkpoint.onnx.builder import Builder
from jaxcomp.checkpoint.onnx.codes import Codes
from jaxcomp.checkpoint.onnx.tensors import Missing, Tensor
from jaxcomp.graph import compat, pointwise
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.symbolic import is_symbolic
from jaxcomp.graph.trace import Node, Value, trace

Rule = Callable[..., Tensor | Sequence[Tensor]]  # of the converter, the node, and its operands
_CUTS = frozenset({"rev", "slice", "split", "unstack"})
_VIEWS = pointwise.IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_SMALL = 1024  # elements. A constant that is larger than what it is made from is left to compute.


class Converter:
    """Adds to `graph`. `rules` are by primitive, or by the name of a jitted function."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.graph, self._rules = Builder(), rules

    def run(
        self, nodes: list[Node], inputs: list[Value], outputs: list[Value], given: Sequence[Tensor]
    ) -> list[Tensor]:
        tensors = dict(zip(inputs, given, strict=True))
        steps = [*self._steps(nodes)]
        readers = collections.Counter([*outputs, *(x for _, node in steps for x in node.inputs)])

        def read(value: Value) -> Tensor:
            return tensors[value] if value in tensors else constant(value.constant, value.dtype)

        for name, node in steps:
            results = self._step(name, node, [*map(read, node.inputs)])
            for value, x in zip(node.outputs, results, strict=True):
                tensors[value] = x.written() if readers[value] > 1 else x
        return [*map(read, outputs)]

    def inline(self, function: Callable[..., Any], *operands: Tensor) -> Tensor:
        """Converts a function of arrays that says what a primitive does in simpler ones."""
        abstract = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        graph = trace(lambda _, *arrays: function(*arrays), (), Inputs(abstract, {}))
        return self.run(graph.nodes, graph.inputs, graph.outputs, operands)[0]

    def _steps(self, nodes: list[Node]) -> Any:
        for node in nodes:
            if node.primitive == "jit" and node.params["name"].startswith("onnx_"):
                yield node.params["name"], node
            elif node.body is None:
                yield node.primitive, node
            else:
                yield from self._steps(node.body)

    def _step(self, name: str, node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        missing = next((x.source for x in operands if isinstance(x.source, Missing)), None)
        if name == "scan" or not missing:
            if (results := _folded(name, node, operands)) is not None:
                return results
            if name in self._rules:
                found = self._rules[name](self, node, *operands)
                return [found] if isinstance(found, Tensor) else found
        hint = " Export the model in evaluation mode." * name.startswith("random")
        missing = missing or Missing(f"The model uses {name}, which has no ONNX rule.{hint}")
        return [Tensor.of(missing, value.shape, value.dtype) for value in node.outputs]


def constant(array: Any, dtype: Any) -> Tensor:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        reason = "The model draws random numbers. Export it in evaluation mode."
        return Tensor.of(Missing(reason), array.shape, dtype)
    return Tensor.constant(np.asarray(array, dtype))


def _folded(name: str, node: Node, operands: list[Tensor]) -> list[Tensor] | None:
    """Returns the results of a node, if they are constants that are worth storing."""
    if node.eqn is None or name in _VIEWS - {"convert_element_type"} or name == "dim_as_value":
        return None
    if not all(x.is_constant for x in operands) or name.startswith(("random", "scan")):
        return None
    eqn, shapes = node.eqn, [value.shape for value in node.outputs]
    if any(isinstance(x.source, Codes) for x in operands):
        if name not in _CUTS or not operands[0].is_known:
            return None
        parts = [compat.bind(eqn, [x]) for x in vars(operands[0].value(whole=True)).values()]
        return [Tensor.constant(Codes(*map(np.asarray, each))) for each in zip(*parts, strict=True)]
    if name in pointwise.PRIMITIVES:
        arrays = np.broadcast_arrays(*(x.value() for x in operands))
    elif all(x.is_known for x in operands) and not any(map(is_symbolic, sum(shapes, ()))):
        arrays = tuple(x.value(whole=True) for x in operands)
    else:
        return None
    size = arrays[0].size if name in pointwise.PRIMITIVES else sum(map(math.prod, shapes))
    if size > max(_SMALL, sum(x.value().size for x in operands)):
        return None
    results = compat.bind(eqn, [*arrays])
    return [Tensor.constant(np.asarray(x), shape) for x, shape in zip(results, shapes, strict=True)]
