// reverse_roll: windows [B * windows, w * w, C] to a map [B, H * W, C]. With kPartition, its inverse.
// Both copy whole rows, so they are bound by memory. Padding comes from a row of zeros in the workspace.
#include "layout/copy.cuh"
#include "layout/windows.cuh"

struct Source {
  WindowGrid grid;
  __device__ int64_t operator()(int64_t row) const { return kPartition ? grid.map_row(row) : grid.window_row(row); }
};

size_t workspace_size(const Call& call) {
  const Tensor& x = call.x;
  return kPartition && x.rows() != call.out.rows() ? x.dim(-1) * x.element_size() : 0;
}

auto tactics(const Call&) { return copy_tactics(); }

void launch(const Call& call) {
  const Tensor &x = call.x, &out = call.out;
  const Attrs& a = call.attrs;
  const Source source{WindowGrid(a.height, a.width, a.window_size, a.shift_size)};
  if (const size_t zeros = workspace_size(call)) check(cudaMemsetAsync(call.workspace, 0, zeros, call.stream));
  gather_rows(x.data, out.data, out.rows(), x.dim(-1) * x.element_size(), source, call.stream, call.workspace,
              selected_tactic(call));
}
