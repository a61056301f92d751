# yaml-language-server: $schema=./schema.json
# Swin-T on TensorRT's own layers, with no plugins.
extends: swin.yaml
impl: native
