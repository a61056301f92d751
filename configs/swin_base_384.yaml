# yaml-language-server: $schema=./schema.json
extends: swin_base.yaml
weights: hf://timm/swin_base_patch4_window12_384.ms_in1k
params: {size: 384, window: 12}
dims:
  batch: {min: 1, opt: 8, max: 32}
images: {resize: 384}
