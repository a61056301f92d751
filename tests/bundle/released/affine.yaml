precision: fp32
backend: cuda
builder: {architectures: [sm_75, sm_80, sm_90, sm_100, sm_120]}
weights: affine.npz
custom_ops:
  affine:
    source: affine.cu
    inputs:
      x: {shape: [rows, columns]}
      scale: {shape: [columns]}
    attrs:
      shift: {type: float, default: 0}
    outputs:
      y: {shape: [rows, columns]}
    reference: {numpy: "affine.py:affine"}
dims:
  batch: {min: 1, opt: 2, max: 4}
inputs:
  x: {dtype: float32, shape: [batch, 8]}
ops:
  - {name: y, op: affine, attrs: {shift: 0.5}, weights: {scale: scale}}
outputs: [y]
