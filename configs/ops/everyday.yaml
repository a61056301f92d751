# yaml-language-server: $schema=../schema.json
# The small ops that go around the others.
precision: fp16
dims:
  batch: {min: 1, opt: 8, max: 32}
inputs:
  x: {dtype: float16, shape: [batch, 64, 14, 14]}
ops:
  - {name: pooled, op: mean, inputs: [x], attrs: {axis: [2, 3], keepdims: true}}
  - {name: gate, op: sigmoid}
  - {name: gated, op: mul, inputs: [x, gate]}
  - {name: sum, op: add, inputs: [gated, x]}
  - {name: hard, op: relu}
  - {name: soft, op: gelu, inputs: [sum]}
  - {name: both, op: concat, inputs: [hard, soft], attrs: {axis: 1}}
  - {name: flat, op: reshape, attrs: {shape: [batch, 128, -1]}}
  - {name: tokens, op: transpose, attrs: {perm: [0, 2, 1]}}
  - {name: y, op: softmax}
outputs: [y]
