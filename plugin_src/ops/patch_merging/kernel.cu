// Merges each 2 x 2 tokens of a map [B, H * W, C] to give [B, H * W / 4, 4 * C]. It copies rows of C, so it is bound by
// memory.
#include "layout/copy.cuh"
#include "layout/windows.cuh"

struct Source {
  MergeGrid grid;
  __device__ int64_t operator()(int64_t row) const { return grid.first_row(row / 4) + grid.step(row % 4); }
};

void launch(const Call& call) {
  const Tensor& x = call.x;
  gather_rows(x.data, call.out.data, x.rows(), x.dim(-1) * x.element_size(), Source{{call.attrs.width / 2}},
              call.stream);
}
