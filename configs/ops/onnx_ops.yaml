# yaml-language-server: $schema=../schema.json
# Any standard ONNX op goes by its ONNX name.
precision: fp16
dims:
  batch: {min: 1, opt: 4, max: 8}
  side: {min: 9, opt: 32, max: 64}
inputs:
  x: {dtype: float16, shape: [batch, 16, side, side]}
ops:
  - {name: leaky, op: LeakyRelu, attrs: {alpha: 0.1}}
  - {name: pooled, op: MaxPool, attrs: {kernel_shape: [3, 3], strides: [2, 2]}}
  - {name: y, op: Resize, attrs: {scales: [1, 1, 2, 2], mode: nearest}}
outputs: [y]
