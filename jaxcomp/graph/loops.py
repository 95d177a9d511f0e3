"""The body of a scan, as nodes that can be analysed and run like any others."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxcomp.graph import compat, trace
from jaxcomp.graph.trace import Node, Value


@dataclasses.dataclass(eq=False)
class Loop:
    """A scan. Its operands are constants, a carry and sliced arrays, in that order."""

    node: Node
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    @classmethod
    def of(cls, node: Node) -> "Loop":
        body = node.params["jaxpr"]
        inputs = [trace.value_of(var) for var in compat.open_jaxpr(body)[0].invars]
        nodes, outputs = trace.expand(body, inputs, node.in_custom_rule)
        return cls(node, inputs, nodes, outputs)

    @property
    def length(self) -> int:
        return self.node.params["length"]

    @property
    def reverse(self) -> bool:
        return self.node.params["reverse"]

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns the constants, the carry and the sliced arrays."""
        # Versions of JAX record the counts differently, but only a sliced value changes rank.
        whole = _same_rank(self.inputs, self.node.inputs)
        first = whole - _same_rank(self.outputs, self.node.outputs)
        return list(operands[:first]), list(operands[first:whole]), list(operands[whole:])


def _same_rank(inner: list[Value], outer: list[Value]) -> int:
    return sum(len(a.shape) == len(b.shape) for a, b in zip(inner, outer, strict=True))
