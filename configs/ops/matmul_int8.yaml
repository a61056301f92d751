# yaml-language-server: $schema=../schema.json
# int8 in and out, with fixed scales.
precision: int8
dims:
  rows: {min: 1, opt: 512, max: 2048}
inputs:
  x: {dtype: int8, shape: [rows, 1024], range: [-127, 127]}
  y: {dtype: int8, shape: [768, 1024], range: [-127, 127]}
ops:
  - {name: product, op: matmul, attrs: {transpose_y: true, scale_x: 0.02, scale_y: 0.01, scale_out: 1}}
outputs: [product]
