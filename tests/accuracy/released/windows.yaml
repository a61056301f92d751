precision: int8
impl: native
dims: {n: {min: 1, opt: 2, max: 6}}
calibration: {file: windows.json}
weights: windows.npz
inputs: {x: {shape: [n, 8]}}
ops:
  - {name: tokens, op: reshape, attrs: {shape: [n, 4, 2]}}
  - {name: qkv, op: linear}
  - {name: y, op: window_attention, attrs: {window_size: 2, input_resolution: 2, heads: 1}}
outputs: [y]
