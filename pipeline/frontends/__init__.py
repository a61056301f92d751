"""The two ways to describe a network, YAML and ONNX. Both make the same graph."""
