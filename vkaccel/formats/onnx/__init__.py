"""ONNX models to Graphs. It needs the `onnx` package, so nothing imports it before it meets such a model."""
