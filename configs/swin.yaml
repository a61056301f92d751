# yaml-language-server: $schema=./schema.json
# Swin-T (Liu et al., 2021), op by op.
#
# An op reads the result of the op above it unless it lists `inputs`. Its weights go by its full name, which here is
# the one that timm uses: the op layers.0.blocks.1.attn.qkv takes layers.0.blocks.1.attn.qkv.weight and .bias.
precision: fp16
impl: plugin
weights: hf://timm/swin_tiny_patch4_window7_224.ms_in1k

params:
  size: 224
  patch: 4
  window: 7
  depths: [2, 2, 6, 2]
  heads: [3, 6, 12, 24]
  pad: false

dims:
  batch: {min: 1, opt: 32, max: 128}

inputs:
  image: {dtype: float32, shape: [batch, 3, size, size]}

blocks:
  attention:
    params: {sides: null, num_heads: null, shift: null}
    ops:
      - name: windows
        op: window_partition
        attrs: &windows {window_size: window, input_resolution: $(sides), shift_size: shift, pad: $(pad)}
      - name: qkv
        op: linear
      - name: heads
        op: window_attention
        attrs: {<<: *windows, heads: num_heads}
        weights: {relative_position_bias_table: $(scope).relative_position_bias_table}
      - name: proj
        op: linear
      - name: tokens
        op: reverse_roll
        attrs: *windows

  mlp:
    ops:
      - {name: fc1, op: linear}
      - {name: act, op: gelu}
      - {name: fc2, op: linear}

  transformer:
    params: {sides: null, num_heads: null, shift: null}
    ops:
      - {name: norm1, op: layer_norm}
      - name: attn
        block: attention
        params: {sides: $(sides), num_heads: $(num_heads), shift: $(shift)}
      - {name: add1, op: add, inputs: [x, attn]}
      - {name: norm2, op: layer_norm}
      - {name: mlp, block: mlp}
      - {name: add2, op: add, inputs: [add1, mlp]}

  downsample:
    params: {sides: null}
    ops:
      - {name: merge, op: patch_merging, attrs: {input_resolution: $(sides)}}
      - {name: norm, op: layer_norm}
      - {name: reduction, op: linear}

  stage:
    params:
      stage: null
      rows: $(size // patch // 2 ** stage)
      columns: $(rows)
      shifts: $(size // patch // 2 ** stage > window)   # not when one window covers the whole map
    ops:
      - name: downsample
        block: downsample
        when: $(stage > 0)
        params: {sides: [$(2 * rows), $(2 * columns)]}
      - name: blocks
        block: transformer
        repeat: $(depths[stage])
        params:
          sides: [$(rows), $(columns)]
          num_heads: $(heads[stage])
          shift: $(window // 2 if shifts and i % 2 == 1 else 0)

ops:
  - {name: patch_embed.proj, op: patch_embed}
  - {name: patch_embed.norm, op: layer_norm}
  - name: layers
    block: stage
    repeat: $(len(depths))
    params: {stage: $(i)}
  - {name: norm, op: layer_norm}
  - {name: pool, op: mean, attrs: {axis: 1}}
  - {name: head.fc, op: linear, outputs: [logits]}

outputs: [logits]

images: {resize: 248, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
calibration: {data: photos}
verify: {data: photos}
