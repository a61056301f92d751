// Permutes axes. Bound by memory: it copies rows if the last axis stays, and goes through tiles if not.
#include "layout/copy.cuh"
#include "layout/transpose.cuh"

// A tile would be mostly empty if one side of the matrices is this short. A thread then moves a whole line of that
// side.
constexpr int kShort = 12;

__global__ void __launch_bounds__(256)
    thin_kernel(const T* in, T* out, const __grid_constant__ Transposition t, int64_t lines, Div64 per_matrix) {
  const int64_t index = blockIdx.x * int64_t(256) + threadIdx.x;
  const auto [matrix, line] = per_matrix.divide(index);
  int64_t starts[2];
  t.starts.offsets(matrix, starts);
  wait_for_inputs();
  if (index >= lines) return;
  const bool low = t.rows < t.columns;
  const int length = low ? t.rows : t.columns;
  in += starts[0] + line * (low ? 1 : t.in_pitch), out += starts[1] + line * (low ? t.out_pitch : 1);
  const int64_t in_step = low ? t.in_pitch : 1, out_step = low ? 1 : t.out_pitch;
  for (int first = 0; first < length; first += 4, in += 4 * in_step, out += 4 * out_step) {
    T values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = first + i < length ? in[i * in_step] : T();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < length) out[i * out_step] = values[i];
    }
  }
}

void launch(const Call& call) {
  const Tensor &x = call.x, &out = call.out;
  Strides<1> map;
  for (int axis = out.rank - 1; axis >= 0; --axis)
    map.add_outer_axis(out.dim(axis), {x.count(call.attrs.perm[axis] + 1)});
  const int64_t inner = map.sizes[0].value, *strides = map.strides[0];
  if (strides[0] <= 1) {
    StridedRows rows;
    for (int axis = 1; axis < map.rank; ++axis) rows.map.add_outer_axis(map.sizes[axis].value, {strides[axis] / inner});
    return gather_rows(x.data, out.data, out.count() / inner, inner * sizeof(T), rows, call.stream);
  }
  Transposition t{inner, 1, strides[0], 1, inner};
  int64_t out_stride = inner;
  for (int axis = 1; axis < map.rank; out_stride *= map.sizes[axis++].value) {
    const int64_t size = map.sizes[axis].value;
    if (strides[axis] == 1) {
      t.columns = t.out_rows = size, t.out_pitch = out_stride;
    } else {
      t.matrices *= size, t.starts.add_outer_axis(size, {strides[axis], out_stride});
    }
  }
  const auto [shorter, longer] = std::minmax(t.rows, t.columns);
  if (shorter > kShort) return transpose(x.as<T>(), out.as<T>(), t, call.stream);
  const int64_t lines = t.matrices * longer;
  enqueue(thin_kernel, {ceil_div(lines, 256), 256}, call.stream, x.as<T>(), out.as<T>(), t, lines, Div64(longer));
}
