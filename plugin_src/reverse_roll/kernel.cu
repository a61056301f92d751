// reverse_roll: windows [B * windows, w * w, C] to a map [B, H * W, C]. With kPartition, its inverse.
// Both copy whole rows, so they are bound by memory.
#include "common/copy.cuh"
#include "common/windows.cuh"

struct Source {
  WindowGrid grid;
  __device__ int64_t operator()(int64_t row) const { return kPartition ? grid.map_row(row) : grid.window_row(row); }
};

void launch(const Call& call) {
  const Tensor& x = call.inputs[0];
  const Attrs& a = call.attrs;
  const Source source{WindowGrid(a.height, a.width, a.window_size, a.shift_size)};
  gather_rows(x.data, call.outputs[0].data, x.rows(), x.dim(-1) * x.element_size(), source, call.stream);
}
