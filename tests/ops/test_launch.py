"""How the built-in kernels are launched."""

import pytest

from tests.harness import Model, noise

# The calls of two threads, in the order that can leave the first with the second's limit.
INTERLEAVED = """
#include "common/device.cuh"
__global__ void last_word(float* y, int words) {
  extern __shared__ float memory[];
  memory[words - 1] = words;
  *y = memory[words - 1];
}
void launch(const Call& call) {
  allow_shared(last_word, 60 << 10);
  allow_shared(last_word, 40 << 10);
  last_word<<<1, 1, 60 << 10, call.stream>>>(call.y.as<y_type>(), 15 << 10);
}
"""


@pytest.mark.gpu
def test_a_smaller_launch_does_not_lower_a_kernels_shared_memory_limit(tmp_path):
    (source := tmp_path / "interleaved.cu").write_text(INTERLEAVED)
    declaration = {"source": str(source), "inputs": {"x": {}}, "outputs": {"y": {"dtype": "float32", "shape": [1]}}}
    model = Model([{"name": "y", "op": "probe"}], {"x": noise((1,))}, extra={"custom_ops": {"probe": declaration}})
    model.check("plugin", [15 << 10])
