# yaml-language-server: $schema=../schema.json
precision: fp16
weights: deformable.safetensors
ignore_weights: [predictor.*]   # deformable_block.yaml reads these
dims:
  batch: {min: 1, opt: 2, max: 4}
  height: {min: 5, opt: 50, max: 64}
  width: {min: 5, opt: 50, max: 64}
inputs:
  x: {dtype: float16, shape: [batch, 32, height, width]}
  offset: {dtype: float16, shape: [batch, 18, height, width], range: [-3, 3]}
  mask: {dtype: float16, shape: [batch, 9, height, width], range: [0, 1]}
ops:
  - {name: conv, op: deformable_conv, inputs: [x, offset, mask], attrs: {paddings: 1}}
outputs: [conv]
