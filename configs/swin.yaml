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

dims:
  batch: {min: 1, opt: 32, max: 128}

inputs:
  image: {dtype: float32, shape: [batch, 3, size, size]}

blocks:
  attention:
    params: {side: null, num_heads: null, shift: null}
    ops:
      - name: windows
        op: window_partition
        attrs: {window_size: window, input_resolution: side, shift_size: shift}
      - name: qkv
        op: linear
      - name: heads
        op: window_attention
        attrs: {window_size: window, input_resolution: side, shift_size: shift, heads: num_heads}
        weights: {relative_position_bias_table: $(scope).relative_position_bias_table}
      - name: proj
        op: linear
      - name: tokens
        op: reverse_roll
        attrs: {window_size: window, input_resolution: side, shift_size: shift}

  mlp:
    ops:
      - {name: fc1, op: linear}
      - {name: act, op: gelu}
      - {name: fc2, op: linear}

  transformer:
    params: {side: null, num_heads: null, shift: null}
    ops:
      - {name: norm1, op: layer_norm}
      - name: attn
        block: attention
        params: {side: $(side), num_heads: $(num_heads), shift: $(shift)}
      - {name: add1, op: add, inputs: [x, attn]}
      - {name: norm2, op: layer_norm}
      - {name: mlp, block: mlp}
      - {name: add2, op: add, inputs: [add1, mlp]}

  downsample:
    params: {side: null}
    ops:
      - {name: merge, op: patch_merging, attrs: {input_resolution: side}}
      - {name: norm, op: layer_norm}
      - {name: reduction, op: linear}

  stage:
    params:
      stage: null
      side: $(size // patch // 2 ** stage)
    ops:
      - name: downsample
        block: downsample
        when: $(stage > 0)
        params: {side: $(2 * side)}
      - name: blocks
        block: transformer
        repeat: $(depths[stage])
        params:
          side: $(side)
          num_heads: $(heads[stage])
          # Every second block shifts by half a window, unless one window covers the whole map.
          shift: $(window // 2 if i % 2 == 1 and side > window else 0)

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
