# yaml-language-server: $schema=./schema.json
# ResNet-50 (He et al., 2016), op by op, with the weights under the names that timm and torchvision use.
#
# An op with a capital is a standard ONNX op. Each BatchNormalization is folded into the convolution before it.
precision: fp16
weights: hf://timm/resnet50.a1_in1k

params:
  size: 224
  depths: [3, 4, 6, 3]
  block: bottleneck   # or basic, for ResNet-18 and -34
  groups: 1   # more for ResNeXt
  widens: true   # whether the first stage has more channels than the stem

dims:
  batch: {min: 1, opt: 32, max: 128}

inputs:
  image: {dtype: float32, shape: [batch, 3, size, size]}

blocks:
  conv_norm:
    params: {conv: null, norm: null, stride: 1, padding: 0, groups: 1}   # conv and norm start the names of the weights
    ops:
      - name: conv
        op: conv2d
        attrs: {strides: $(stride), paddings: $(padding), groups: $(groups)}
        weights: {filter: $(conv).weight}
      - name: norm
        op: BatchNormalization
        weights:
          scale: $(norm).weight
          B: $(norm).bias
          input_mean: $(norm).running_mean
          input_var: $(norm).running_var

  bottleneck:
    params: {first: null, stride: null}   # the first block of a stage changes the channels, and has its stride
    ops:
      - &downsample
        name: downsample
        block: conv_norm
        when: $(first)
        params: {conv: $(scope).downsample.0, norm: $(scope).downsample.1, stride: $(stride)}
      - name: reduce
        block: conv_norm
        inputs: [x]
        params: {conv: $(scope).conv1, norm: $(scope).bn1}
      - {name: act1, op: relu}
      - name: spatial
        block: conv_norm
        params: {conv: $(scope).conv2, norm: $(scope).bn2, stride: $(stride if first else 1), padding: 1, groups: $(groups)}
      - {name: act2, op: relu}
      - name: expand
        block: conv_norm
        params: {conv: $(scope).conv3, norm: $(scope).bn3}
      - {name: add, op: add, inputs: [expand, downsample]}
      - {name: act3, op: relu}

  basic:
    params: {first: null, stride: null}
    ops:
      - *downsample
      - name: spatial1
        block: conv_norm
        inputs: [x]
        params: {conv: $(scope).conv1, norm: $(scope).bn1, stride: $(stride if first else 1), padding: 1}
      - {name: act1, op: relu}
      - name: spatial2
        block: conv_norm
        params: {conv: $(scope).conv2, norm: $(scope).bn2, padding: 1}
      - {name: add, op: add, inputs: [spatial2, downsample]}
      - {name: act2, op: relu}

ops:
  - {name: stem, block: conv_norm, params: {conv: conv1, norm: bn1, stride: 2, padding: 3}}
  - {name: act1, op: relu}
  - {name: maxpool, op: MaxPool, attrs: {kernel_shape: [3, 3], strides: [2, 2], pads: [1, 1, 1, 1]}}
  - {name: layer1, block: $(block), repeat: "$(depths[0])", params: {first: $(i == 0 and widens), stride: 1}}
  - {name: layer2, block: $(block), repeat: "$(depths[1])", params: {first: $(i == 0), stride: 2}}
  - {name: layer3, block: $(block), repeat: "$(depths[2])", params: {first: $(i == 0), stride: 2}}
  - {name: layer4, block: $(block), repeat: "$(depths[3])", params: {first: $(i == 0), stride: 2}}
  - {name: pool, op: mean, attrs: {axis: [2, 3]}}
  - {name: fc, op: linear, outputs: [logits]}

outputs: [logits]

images: {resize: 235, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
calibration: {data: photos}
verify: {data: photos}
