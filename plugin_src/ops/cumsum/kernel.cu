// The cumulative sum along one axis. Floats are added in float32, and integers wrap around.
#include "selection/scan.cuh"

using Sum = std::conditional_t<std::is_integral_v<T>, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>, float>;

struct Accumulate {
  const T* x;
  T* out;
  bool exclusive;

  __device__ Sum read(int64_t offset) const { return Sum(x[offset]); }
  __device__ void write(int64_t offset, Sum before, Sum value) const {
    out[offset] = T(exclusive ? before : before + value);
  }
};

LineScan<Sum> plan(const Call& call, Workspace& workspace) {
  const int axis = call.attrs.axis;
  return {call.x.count(0, axis), call.x.dim(axis), call.x.count(axis + 1), call.attrs.reverse, workspace};
}

size_t workspace_size(const Call& call) {
  Workspace workspace(nullptr);
  plan(call, workspace);
  return workspace.used;
}

void launch(const Call& call) {
  Workspace workspace(call.workspace);
  plan(call, workspace).run(Accumulate{call.x.as<T>(), call.out.as<T>(), call.attrs.exclusive}, call.stream);
}
