precision: int8
impl: native
dims: {n: {min: 1, opt: 2, max: 6}}
calibration: {file: ops.json}
weights: weights.npz
inputs: {x: {shape: [n, 8]}}
ops:
  - {name: a, op: linear}
  - {name: halves, op: split, attrs: {axis: 1, num: 2}, outputs: [left, right]}
  - {name: b, op: linear, inputs: [right], outputs: [y]}
outputs: [y]
