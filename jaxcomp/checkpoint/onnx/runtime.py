"""Runs a model in ONNX Runtime: to check it, and to measure what its convolutions give."""

import collections
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

Feed = Mapping[str, np.ndarray]


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Without fused integer kernels, whose results depend on the CPU.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def round_outputs(model: onnx.ModelProto, feeds: Iterable[Feed]) -> None:
    """Rounds to 8 bits what each convolution on bytes gives, where no quantizer follows already.

    An integer convolution must have an integer result. The range is the widest that was seen.
    """
    graph, readers = model.graph, collections.defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    makers = {name: node for node in graph.node for name in node.output}
    types = {each.name: each.data_type for each in graph.initializer}

    def after(name: str, kind: str) -> str | None:
        only = [node.op_type for node in readers[name]] == [kind]
        return readers[name][0].output[0] if only else None

    def is_bytes(name: str) -> bool:
        is_rounded = name in makers and makers[name].op_type == "DequantizeLinear"
        return is_rounded and types[makers[name].input[2]] in (
            onnx.TensorProto.INT8,
            onnx.TensorProto.UINT8,
        )

    convs = [x for x in graph.node if x.op_type == "Conv" and all(map(is_bytes, x.input[:2]))]
    ends = [after(node.output[0], "Relu") or node.output[0] for node in convs]
    if not (names := [name for name in ends if not after(name, "QuantizeLinear")]):
        return
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    run = session(model).run
    del graph.output[-len(names) :]
    seen = np.array([[(x.min(), x.max()) for x in run(names, feed)] for feed in feeds])
    if not (seen.size and np.isfinite(seen).all()):
        raise ValueError("calibration must hold a batch, on which the model's values are finite.")

    grids: dict[str, tuple[str, ...]] = {}
    for name, low, high in zip(names, seen[..., 0].min(0), seen[..., 1].max(0), strict=True):
        step = np.float32((max(high, 0) - min(low, 0)) / 255 or 1)
        grid = {f"{name}_step": step, f"{name}_zero": np.uint8(np.rint(-min(low, 0) / step))}
        graph.initializer.extend(numpy_helper.from_array(np.array(x), n) for n, x in grid.items())
        grids |= dict.fromkeys(filter(None, [name, after(name, "MaxPool")]), tuple(grid))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in grids:
            node.output[0], codes = f"{name}_float", f"{name}_codes"
            nodes.append(
                helper.make_node("QuantizeLinear", [node.output[0], *grids[name]], [codes])
            )
            nodes.append(helper.make_node("DequantizeLinear", [codes, *grids[name]], [name]))
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
