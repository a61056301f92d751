"""Builds the graph from an ONNX file."""
