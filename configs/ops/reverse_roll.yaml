# yaml-language-server: $schema=../schema.json
precision: fp16
dims:
  batch: {min: 1, opt: 8, max: 32}
inputs:
  windows: {dtype: float16, shape: [batch * 64, 49, 96]}
ops:
  - {name: tokens, op: reverse_roll, attrs: {window_size: 7, input_resolution: 56, shift_size: 3}}
outputs: [tokens]
