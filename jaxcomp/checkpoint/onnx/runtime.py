"""Runs a model in ONNX Runtime, to check it or to calibrate it."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime

Feed = Mapping[str, np.ndarray]


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Without fused integer kernels, whose results depend on the CPU.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
