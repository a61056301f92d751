// Splits rows of bytes, [outer, sum of widths], into kParts tensors [outer, width], in one launch.
//
// Blocks go through the input a group of rows at a time, and write each part's share of that group. So the input comes
// from memory once, however narrow the parts are.
#include "common/copy.cuh"

struct Parts {
  const uint8_t* in;
  int64_t outer, row_bytes, group_rows;
  Div64 group_chunks;
  struct Part {
    uint8_t* out;
    int64_t start, offset;  // its first chunk in a group, and its first byte in a row
    Div64 width;
  } parts[kParts];

  struct Cursor {
    const uint8_t* at;
    int64_t left, width;
    __device__ void next(const Parts& all) { at += left + all.row_bytes - width, left = width; }
  };
  // With short rows, blocks go through the input in order, so each fetches a later block's share into L2.
  __device__ auto locator(int64_t first_chunk, int chunks) const {
    const int64_t ahead = 16 * first_chunk + (4 << 20) + 128 * threadIdx.x;
    if (row_bytes < 1 << 16 && 8 * threadIdx.x < chunks && ahead < outer * row_bytes) prefetch(in + ahead);
    return [this](int64_t chunk) { return locate(chunk); };
  }
  __device__ Chunk<Cursor> locate(int64_t chunk) const {
    const auto [group, inside] = group_chunks.divide(chunk);
    const Part& part = parts[item_at(parts, inside)];
    const int64_t width = part.width.value, position = group * group_rows * width + 16 * (inside - part.start);
    const auto [row, column] = part.width.divide(position);
    const Cursor from{in + row * row_bytes + part.offset + column, width - int64_t(column), width};
    return {part.out + position, chunk_bytes(outer * width - position), from};
  }
};

void launch(const Call& call) {
  const Tensor& x = call.inputs[0];
  const int axis = call.attrs.axis;
  Parts all{x.as<uint8_t>(), x.count(0, axis), x.count(axis) * x.element_size()};
  // With a multiple of 16 rows, every part's share of a group is whole chunks.
  all.group_rows = std::min(all.outer, 16 * ceil_div(1024, all.row_bytes));
  uintptr_t bits = uintptr_t(x.data);
  int64_t chunks = 0, offset = 0, shortest = all.row_bytes;
  for (int i = 0; i < kParts; ++i) {
    const int64_t width = call.outputs[i].count(axis) * x.element_size();
    all.parts[i] = {call.outputs[i].as<uint8_t>(), chunks, offset, width};
    chunks += ceil_div(all.group_rows * width, 16), offset += width;
    bits |= uintptr_t(call.outputs[i].data) | width, shortest = std::min(shortest, width);
  }
  all.group_chunks = chunks;
  copy_runs(all, ceil_div(all.outer, all.group_rows) * chunks, bits, shortest, call.stream);
}
