# yaml-language-server: $schema=../schema.json
precision: fp16
dims:
  batch: {min: 1, opt: 8, max: 32}
  length: {min: 40, opt: 128, max: 256}
inputs:
  x: {dtype: float16, shape: [batch, length, 96]}
ops:
  - {name: thirds, op: split, inputs: [x], outputs: [q, k, v], attrs: {axis: -1, num: 3}}
  - {name: uneven, op: split, inputs: [q], outputs: [first, middle, last], attrs: {axis: 1, sections: [1, -1, 7]}}
outputs: [first, middle, last, k, v]
