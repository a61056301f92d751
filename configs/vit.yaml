# yaml-language-server: $schema=./schema.json
# ViT-B/16 (Dosovitskiy et al., 2021), op by op.
#
# An op's weights go by its full name, which here is the one that timm uses: the op blocks.0.attn.qkv takes
# blocks.0.attn.qkv.weight and .bias. An op with a capital is a standard ONNX op.
precision: fp16
weights: hf://timm/vit_base_patch16_224.augreg2_in21k_ft_in1k

params:
  size: 224
  depth: 12
  heads: 12
  epsilon: 1e-6

dims:
  batch: {min: 1, opt: 32, max: 128}

inputs:
  image: {dtype: float32, shape: [batch, 3, size, size]}

blocks:
  attention:
    ops:
      - {name: qkv, op: linear}
      - {name: heads, op: attention, attrs: {heads: heads, joined: qkv}}
      - {name: proj, op: linear}

  mlp:
    ops:
      - {name: fc1, op: linear}
      - {name: act, op: gelu}
      - {name: fc2, op: linear}

  transformer:
    ops:
      - {name: norm1, op: layer_norm, attrs: &norm {epsilon: $(epsilon)}}
      - {name: attn, block: attention}
      - {name: add1, op: add, inputs: [x, attn]}
      - {name: norm2, op: layer_norm, attrs: *norm}
      - {name: mlp, block: mlp}
      - {name: add2, op: add, inputs: [add1, mlp]}

ops:
  - {name: patch_embed.proj, op: patch_embed}
  - {name: class_tokens, op: Expand, inputs: [], weights: {input: cls_token}, attrs: {shape: [$(batch), 1, 1]}}
  - {name: tokens, op: concat, inputs: [class_tokens, patch_embed.proj], attrs: {axis: 1}}
  - {name: positions, op: add, weights: {y: pos_embed}}
  - {name: blocks, block: transformer, repeat: $(depth)}
  - {name: class_token, op: Gather, attrs: {axis: 1, indices: 0}}
  - {name: norm, op: layer_norm, attrs: *norm}
  - {name: head, op: linear, outputs: [logits]}

outputs: [logits]

images: {resize: 248, mean: [0.5], std: [0.5]}
calibration: {data: photos}
verify: {data: photos}
