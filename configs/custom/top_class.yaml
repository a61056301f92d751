# yaml-language-server: $schema=../schema.json
# The best class of each row, and its probability.
# Shows outputs of different dtypes, an optional input, a workspace, list and string attributes and dynamic shapes.
precision: fp16

custom_ops:
  top_class:
    source: top_class.cu
    inputs:
      scores: {shape: [rows, classes]}
      prior: {shape: [classes], optional: true}
    attrs:
      ignore: {type: ints, default: []}
      confidence: {type: string, default: softmax}
    outputs:
      label: {dtype: int32, shape: [rows]}
      score: {dtype: float32, shape: [rows]}
    workspace: 4 * classes
    reference: {numpy: "top_class.py:top_class"}

dims:
  batch: {min: 1, opt: 32, max: 512}
  classes: {min: 8, opt: 1000, max: 2000}
inputs:
  logits: {dtype: float16, shape: [batch, classes]}
  prior: {dtype: float16, shape: [classes]}
ops:
  - {name: plain, op: top_class, inputs: [logits], outputs: [label, score], attrs: {ignore: [0, 5]}}
  - {name: weighted, op: top_class, inputs: [logits, prior], outputs: [label2, score2], attrs: {confidence: sigmoid}}
outputs: [label, score, label2, score2]
