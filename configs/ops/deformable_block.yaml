# yaml-language-server: $schema=../schema.json
# A modulated deformable convolution (DCNv2), which predicts its own offsets and mask. The weights are seeded values.
precision: fp16
weights: deformable.safetensors
dims:
  batch: {min: 1, opt: 2, max: 4}
  height: {min: 5, opt: 50, max: 64}
  width: {min: 5, opt: 50, max: 64}
inputs:
  x: {dtype: float16, shape: [batch, 32, height, width]}
ops:
  - {name: predictor, op: conv2d, attrs: {paddings: 1}}
  - {name: parts, op: split, outputs: [offset, gates], attrs: {axis: 1, sections: [18, 9]}}
  - {name: mask, op: sigmoid, inputs: [gates]}
  - {name: conv, op: deformable_conv, inputs: [x, offset, mask], attrs: {paddings: 1}}
  - {name: y, op: relu}
outputs: [y]
