"""Makes a model faster in ONNX Runtime, given the values that it meets on real data."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from jaxcomp.checkpoint.onnx import runtime
from jaxcomp.checkpoint.onnx.builder import needed

# Two neighbouring inputs must both be high for their products to overflow 16 bits.
_HIGH_CODE, _RARELY = 128, 0.01


class _Index:
    """Who makes and who reads each value of a graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.makers = {name: node for node in graph.node for name in node.output}
        self.constants = {each.name: each for each in graph.initializer}
        self.readers = collections.defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def after(self, name: str, kind: str) -> str | None:
        """The result of its only reader, if that is of this kind."""
        only = [node.op_type for node in self.readers[name]] == [kind]
        return self.readers[name][0].output[0] if only else None

    def stored_as(self, name: str) -> int | None:
        """The type of the integers that it is dequantized from, if it is."""
        is_rounded = name in self.makers and self.makers[name].op_type == "DequantizeLinear"
        return self.constants[self.makers[name].input[2]].data_type if is_rounded else None

    def is_on_bytes(self, node: onnx.NodeProto) -> bool:
        kinds = TensorProto.INT8, TensorProto.UINT8
        is_layer = node.op_type in ("Conv", "MatMul")
        return is_layer and all(self.stored_as(name) in kinds for name in node.input[:2])


def calibrate(model: onnx.ModelProto, feeds: Sequence[runtime.Feed]) -> None:
    if not feeds:
        raise ValueError("calibration must hold a batch.")
    _sign_weights(model, feeds)
    _round_outputs(model, feeds)


def _seen(
    model: onnx.ModelProto,
    names: list[str],
    feeds: Sequence[runtime.Feed],
    summary: Callable[[np.ndarray], Any],
) -> np.ndarray:
    """Returns [feeds, names, ...]: the summary of each value."""
    if not names:
        return np.zeros((len(feeds), 0))
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    run = runtime.session(model).run
    del model.graph.output[-len(names) :]
    return np.array([[summary(x) for x in run(names, feed)] for feed in feeds])


def _sign_weights(model: onnx.ModelProto, feeds: Sequence[runtime.Feed]) -> None:
    """Makes int8 of each uint8 weight whose inputs are too seldom high to saturate a kernel."""
    graph, index = model.graph, _Index(model.graph)
    layers = [*filter(index.is_on_bytes, graph.node)]
    codes = {layer.name: index.makers[layer.input[0]].input[0] for layer in layers}
    names = sorted(set(codes.values()) - index.constants.keys())
    shares = _seen(model, names, feeds, lambda x: np.mean(x >= _HIGH_CODE)).max(0)
    low = {name for name, share in zip(names, shares, strict=True) if share < _RARELY}
    for node in (index.makers[layer.input[1]] for layer in layers):
        is_weight = node.input[0] in index.constants
        is_safe = all(codes.get(each.name) in low for each in index.readers[node.output[0]])
        if is_weight and is_safe and index.stored_as(node.output[0]) == TensorProto.UINT8:
            for place in (0, 2):
                array = numpy_helper.to_array(index.constants[node.input[place]])
                node.input[place] = name = f"{node.name}_signed_{place}"
                index.constants[name] = numpy_helper.from_array((array ^ 128).view(np.int8), name)
    _, read = needed(graph.node, (output.name for output in graph.output))
    _replace(graph, graph.node, [x for name, x in index.constants.items() if name in read])


def _round_outputs(model: onnx.ModelProto, feeds: Sequence[runtime.Feed]) -> None:
    """Rounds to 8 bits what each convolution on bytes gives, where no quantizer follows already.

    An integer convolution must have an integer result. The range is the widest that was seen.
    """
    graph, index = model.graph, _Index(model.graph)
    convs = [node for node in graph.node if node.op_type == "Conv" and index.is_on_bytes(node)]
    ends = [index.after(node.output[0], "Relu") or node.output[0] for node in convs]
    if not (names := [name for name in ends if not index.after(name, "QuantizeLinear")]):
        return
    seen = _seen(model, names, feeds, lambda x: (x.min(), x.max()))
    if not np.isfinite(seen).all():
        raise ValueError("The model's values are not finite on a batch of calibration.")

    grids: dict[str, tuple[str, ...]] = {}
    for name, low, high in zip(names, seen[..., 0].min(0), seen[..., 1].max(0), strict=True):
        step = np.float32((max(high, 0) - min(low, 0)) / 255 or 1)
        grid = {f"{name}_step": step, f"{name}_zero": np.uint8(np.rint(-min(low, 0) / step))}
        graph.initializer.extend(numpy_helper.from_array(np.array(x), n) for n, x in grid.items())
        grids |= dict.fromkeys(filter(None, [name, index.after(name, "MaxPool")]), tuple(grid))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in grids:
            node.output[0], codes = f"{name}_float", f"{name}_codes"
            nodes.append(
                helper.make_node("QuantizeLinear", [node.output[0], *grids[name]], [codes])
            )
            nodes.append(helper.make_node("DequantizeLinear", [codes, *grids[name]], [name]))
    _replace(graph, nodes, graph.initializer)


def _replace(graph: onnx.GraphProto, nodes: Any, constants: Any) -> None:
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, constants))
