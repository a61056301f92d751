# yaml-language-server: $schema=./schema.json
# Swin-T as a backbone for detection and segmentation: any height and width that are multiples of 32, and four
# feature maps out, [batch, C, H, W] at strides 4, 8, 16 and 32. Each map is padded to whole windows inside a block.
extends: swin.yaml

ignore_weights: [norm.*, head.*]   # the classifier

params: {pad: true}

dims:
  batch: {min: 1, opt: 1, max: 2}
  height: {min: 224, opt: 800, max: 1344, multiple_of: 32}
  width: {min: 224, opt: 1344, max: 1344, multiple_of: 32}

inputs:
  image: {shape: [batch, 3, height, width]}

blocks:
  stage:
    params:
      rows: $(height // patch // 2 ** stage)
      columns: $(width // patch // 2 ** stage)
      shifts: true
  channels_first:
    params: {stride: null}
    ops:
      - {name: transposed, op: transpose, attrs: {perm: [0, 2, 1]}}
      - {name: map, op: reshape, attrs: {shape: [batch, 0, height // stride, width // stride]}}

ops:
  - {name: patch_embed.proj, op: patch_embed}
  - {name: patch_embed.norm, op: layer_norm}
  - name: layers
    block: stage
    repeat: $(len(depths))
    params: {stage: $(i)}
  - {name: stride4, block: channels_first, inputs: [layers.0], params: {stride: 4}}
  - {name: stride8, block: channels_first, inputs: [layers.1], params: {stride: 8}}
  - {name: stride16, block: channels_first, inputs: [layers.2], params: {stride: 16}}
  - {name: stride32, block: channels_first, inputs: [layers.3], params: {stride: 32}}

outputs: [stride4, stride8, stride16, stride32]

images: {resize: null}
