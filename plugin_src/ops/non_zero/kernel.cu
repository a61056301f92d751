// The coordinates of the true elements of a mask, as the first `count` columns of [rank, elements]. The other columns
// are zeros. It is one prefix sum over the mask, and the stores of the coordinates bound its speed.
#include "selection/scan.cuh"

struct Compact {
  const bool* mask;
  int64_t *coordinates, *count;
  int64_t elements;
  int rank;
  Div64 shape[kMaxRank];

  __device__ int64_t read(int64_t offset) const { return mask[offset]; }
  // The false elements fill the columns from the end, so each column is written exactly once.
  __device__ void write(int64_t offset, int64_t before, int64_t set) const {
    const int64_t column = set ? before : elements - 1 - (offset - before);
    uint64_t rest = set ? offset : 0;
#pragma unroll
    for (int axis = kMaxRank - 1; axis >= 0; --axis) {
      if (axis >= rank) continue;
      const auto parts = shape[axis].divide(rest);
      coordinates[axis * elements + column] = parts.remainder;
      rest = parts.quotient;
    }
    if (offset == elements - 1) *count = before + set;
  }
};

LineScan<int64_t> plan(const Call& call, Workspace& workspace) { return {1, call.x.count(), 1, false, workspace}; }

size_t workspace_size(const Call& call) {
  Workspace workspace(nullptr);
  plan(call, workspace);
  return workspace.used;
}

void launch(const Call& call) {
  const Tensor& x = call.x;
  if (x.count() == 0) return check(cudaMemsetAsync(call.count.data, 0, sizeof(int64_t), call.stream));
  Compact compact{x.as<bool>(), call.coordinates.as<int64_t>(), call.count.as<int64_t>(), x.count(), x.rank, {}};
  for (int axis = 0; axis < x.rank; ++axis) compact.shape[axis] = Div64(x.dim(axis));
  Workspace workspace(call.workspace);
  plan(call, workspace).run(compact, call.stream);
}
