"""Writes a model as ONNX, by converting its traced graph."""
