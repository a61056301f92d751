"""The op graph: built from a config, then given types, implementations and fusions, then written as ONNX."""
