# yaml-language-server: $schema=../schema.json
precision: fp16
dims:
  batch: {min: 1, opt: 8, max: 32}
  length: {min: 1, opt: 128, max: 256}
inputs:
  queries: {dtype: float16, shape: [batch, 8, length, 64]}
  keys: {dtype: float16, shape: [batch, 1, length, 64]}
ops:
  - {name: scores, op: matmul, inputs: [queries, keys], attrs: {transpose_y: true, alpha: 0.125}}
outputs: [scores]
