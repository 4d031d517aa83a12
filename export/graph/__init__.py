"""Querying, building and counting ONNX graphs."""
