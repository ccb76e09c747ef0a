"""The export to ONNX."""
