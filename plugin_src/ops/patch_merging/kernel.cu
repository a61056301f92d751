// A map [B, H * W, C] to [B, H * W / 4, 4 * C]. It copies rows of C, so it is bound by memory.
#include "common/copy.cuh"
#include "common/windows.cuh"

struct Source {
  MergeGrid grid;
  __device__ int64_t operator()(int64_t row) const { return grid.first_row(row / 4) + grid.step(row % 4); }
};

void launch(const Call& call) {
  const Tensor& x = call.inputs[0];
  gather_rows(x.data, call.outputs[0].data, x.rows(), x.dim(-1) * x.element_size(), Source{{call.attrs.width / 2}},
              call.stream);
}
