# yaml-language-server: $schema=./schema.json
extends: swin.yaml
weights: hf://timm/swin_base_patch4_window7_224.ms_in1k
params: {depths: [2, 2, 18, 2], heads: [4, 8, 16, 32]}
