// Permutes axes. Bound by memory: it copies rows if the last axis stays, and goes through tiles if not.
#include "layout/copy.cuh"
#include "layout/transpose.cuh"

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
  transpose(x.as<T>(), out.as<T>(), t, call.stream);
}
