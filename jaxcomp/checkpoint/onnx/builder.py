"""Collects the nodes and initializers of an ONNX graph, each one once."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxcomp.graph import symbolic

_SIZE_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "mod": "Mod",
    "max": "Max",
    "min": "Min",
}


def stored(dtype: Any) -> np.dtype:
    """Returns a dtype as the file has it. Runtimes lack most 16-bit kernels on a CPU."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if is_narrow else dtype)


def code_of(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(stored(dtype))


def declared(name: str, dtype: Any, shape: Sequence[Any]) -> onnx.ValueInfoProto:
    sizes = [str(size) if symbolic.is_symbolic(size) else int(size) for size in shape]
    return helper.make_tensor_value_info(name, code_of(dtype), sizes)


class Builder:
    """A graph under construction. Values are known by their names."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, np.ndarray] = {}
        self._known: dict[Any, list[str]] = {}
        self._variables: dict[str, str] = {}
        self._numbers = itertools.count()

    def name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def __call__(self, kind: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        """Adds a node with one output. An array among its inputs becomes an initializer."""
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        if (key := (kind, *names, repr(attributes))) not in self._known:
            self._known[key] = outputs = [self.name(kind) for _ in range(count)]
            self.nodes.append(helper.make_node(kind, names, outputs, outputs[0], **attributes))
        return self._known[key]

    def constant(self, array: Any, owner: str = "") -> str:
        """Adds an initializer. Equal arrays are stored once for each owner."""
        array = np.asarray(array, stored(array.dtype), order="C")
        digest = hashlib.sha256(f"{owner}{array.dtype}{array.shape}".encode() + array.tobytes())
        self.initializers[name := f"constant_{digest.hexdigest()[:16]}"] = array
        return name

    def add_input(self, name: str, shape: Sequence[Any]) -> None:
        """Reads the sizes of dynamic axes off one of the graph's inputs."""
        for axis, size in enumerate(shape):
            if (line := symbolic.line(size)) and line[0] not in self._variables:
                value = self("Shape", name, start=axis, end=axis + 1)
                if line[1:] != (1, 0):
                    value = self("Div", self("Sub", value, ints(line[2])), ints(line[1]))
                self._variables[line[0]] = value

    def sizes(self, sizes: Sequence[Any]) -> str:
        """Returns a vector of int64 that holds these sizes, of which any may be symbolic."""
        if not any(map(symbolic.is_symbolic, sizes)):
            return self.constant(ints(*sizes))

        def leaf(x: str | int) -> str:
            return self._variables[x] if isinstance(x, str) else self.constant(ints(x))

        def apply(name: str, a: str, b: str) -> str:
            if name == "floordiv":  # Div rounds towards zero.
                return self("Div", self("Sub", a, self("Mod", a, b)), b)
            return self(_SIZE_OPERATORS[name], a, b)

        return self("Concat", *(symbolic.evaluate(size, leaf, apply) for size in sizes), axis=0)

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """Sends new nodes to the list that it gives. They can read all earlier values."""
        outer, self.nodes, self._known = (self.nodes, self._known), [], dict(self._known)
        yield self.nodes
        self.nodes, self._known = outer

    def graph(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> onnx.GraphProto:
        """Returns what the outputs depend on."""
        nodes, read = needed(self.nodes, (output.name for output in outputs))
        arrays = [numpy_helper.from_array(x, n) for n, x in self.initializers.items() if n in read]
        return helper.make_graph(nodes, "model", inputs, outputs, arrays)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def needed(nodes: Sequence[Any], outputs: Iterable[str]) -> tuple[list[Any], set[str]]:
    """Returns the nodes that some values depend on, and all the names that those read."""
    kept, read = [], set(outputs)
    for node in reversed(nodes):
        if not read.isdisjoint(node.output):
            kept.append(node)
            read.update(node.input)
            for body in (each.g for each in node.attribute if each.HasField("g")):
                read |= needed(body.node, (output.name for output in body.output))[1]
    return kept[::-1], read
