"""Turns an ONNX file into the same network that a config's ops make.

`reading` opens the file. `tracing` follows its nodes, folds what is constant, and gives each tensor a shape. The rules
in `recognition` replace runs of steps with built-in ops, and `translating` makes the network's nodes.
"""
