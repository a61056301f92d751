# yaml-language-server: $schema=../schema.json
# Divides each pixel by the root mean square of its channels.
# Shows an in-place output, a non-linear format, dynamic height and width, and a reference in ONNX ops.
precision: fp16
impl: plugin

custom_ops:
  pixel_norm:
    source: pixel_norm.cu
    inputs:
      x: {shape: [n, c, h, w]}
    attrs:
      epsilon: {type: float, default: 1e-4}
    outputs:
      y: {alias: x}
    formats: [float16:HWC8+float16:HWC8]
    reference:
      onnx:
        - {op: Mul, inputs: [x, x], outputs: squares}
        - {op: ReduceMean, inputs: [squares, [1]], outputs: mean}
        - {op: Add, inputs: [mean, epsilon], outputs: padded}
        - {op: Sqrt, inputs: [padded], outputs: rms}
        - {op: Div, inputs: [x, rms], outputs: y}

dims:
  batch: {min: 1, opt: 4, max: 8}
  height: {min: 3, opt: 64, max: 128}
  width: {min: 5, opt: 64, max: 128}
inputs:
  features: {dtype: float16, shape: [batch, 20, height, width]}
ops:
  - {name: normed, op: pixel_norm}
outputs: [normed]
