#!/bin/sh
# Serves every model in this folder. Run it where Triton is installed; its arguments go to tritonserver.
set -eu
here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)

# Each model with plugins has a copy of the adapter, which finds the kernels beside it.
plugins=
for adapter in "$here"/*/*/plugins/libtrt_pipeline.so; do
  if [ -f "$adapter" ]; then plugins="${plugins:+$plugins;}$adapter"; fi
done

exec tritonserver --model-repository="$here" ${plugins:+"--backend-config=tensorrt,plugins=$plugins"} "$@"
