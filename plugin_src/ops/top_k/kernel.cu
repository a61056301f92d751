// The K largest or smallest values along the middle axis of [outer, length, inner], in order, with their indices.
//
// Of equal values the one with the lower index comes first, and NaN counts as larger than any number.
#include "selection/sort.cuh"

using Key = KeyOf<T>;

// The offset of an element in a line of an [outer, length, inner] tensor.
struct Lines {
  int64_t length;
  Div64 inner;

  __device__ int64_t offset(int64_t line, int64_t index) const {
    const auto [outer, column] = inner.divide(line);
    return (outer * length + index) * inner.value + column;
  }
};

struct ReadKeys {
  const T* x;
  Lines lines;
  bool largest;

  __device__ Key operator()(int64_t line, int64_t index) const {
    const Key key = ascending_key(x[lines.offset(line, index)]);
    return largest ? ~key : key;
  }
};

struct WriteResults {
  const T* x;
  T* values;
  int64_t* indices;
  Lines from, to;

  __device__ void operator()(int64_t line, int64_t rank, SortEntry<Key> entry) const {
    const int64_t offset = to.offset(line, rank);
    values[offset] = x[from.offset(line, entry.index)];
    indices[offset] = entry.index;
  }
};

RowSort<Key> plan(const Call& call, Workspace& workspace) {
  const int axis = call.attrs.axis;
  return {call.x.count(0, axis) * call.x.count(axis + 1), call.x.dim(axis), call.values.dim(axis), workspace};
}

size_t workspace_size(const Call& call) {
  Workspace workspace(nullptr);
  plan(call, workspace);
  return workspace.used;
}

void launch(const Call& call) {
  if (call.values.count() == 0) return;
  const int axis = call.attrs.axis;
  const Div64 inner(call.x.count(axis + 1));
  const Lines from{call.x.dim(axis), inner}, to{call.values.dim(axis), inner};
  Workspace workspace(call.workspace);
  plan(call, workspace)
      .run(ReadKeys{call.x.as<T>(), from, call.attrs.largest},
           WriteResults{call.x.as<T>(), call.values.as<T>(), call.indices.as<int64_t>(), from, to}, call.stream);
}
