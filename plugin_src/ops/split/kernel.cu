// Splits rows of bytes, [outer, sum of widths], into kParts tensors [outer, width], in one launch.
//
// Blocks go through the input a group of rows at a time, each writing a piece of one part's share of that group. So the
// input comes from memory once, however narrow the parts are.
#include "layout/copy.cuh"

struct Parts {
  const uint8_t* in;
  int64_t outer, row_bytes, group_rows;
  Div32 group_blocks;
  struct Part {
    uint8_t* out;
    int64_t offset;  // its first byte in a row
    RunLength width;
    int start;  // its first block in a group
  } parts[kParts];

  struct Cursor {
    const uint8_t* at;
    int left, width;
    int64_t gap;
    __device__ void next(const Parts&) { at += left + gap, left = width; }
    __device__ bool narrow(const Parts&) const { return width < 16; }
  };

  int64_t plan(int block_bytes) {
    int blocks = 0;
    for (Part& part : parts) part.start = blocks, blocks += ceil_div(group_rows * part.width.whole.value, block_bytes);
    group_blocks = blocks;
    return ceil_div(outer, group_rows) * blocks;
  }
  __device__ auto locator(int block_bytes) const {
    const auto [group, inside] = group_blocks.divide(blockIdx.x);
    const Part& part = parts[item_at(parts, inside)];
    const int64_t width = part.width.whole.value, first_row = group * group_rows;
    const int64_t position = first_row * width + int64_t(inside - part.start) * block_bytes;
    const Runs runs(part.width, position, min(first_row + group_rows, outer) * width);
    const uint8_t* row = in + runs.first * row_bytes + part.offset;
    return [=, out = part.out + position, pitch = row_bytes](int byte) -> Chunk<Cursor> {
      const auto [run, column, left] = runs.locate(byte);
      return {out + byte, runs.bytes - byte, {row + run * pitch + column, left, int(runs.length.value), pitch - width}};
    };
  }
};

auto tactics(const Call&) { return copy_tactics(); }

void launch(const Call& call) {
  const Tensor& x = call.x;
  const int axis = call.attrs.axis;
  Parts all{x.as<uint8_t>(), x.count(0, axis), x.count(axis) * x.element_size()};
  // With a multiple of 128 rows, every part's share of a group starts on a cache line.
  all.group_rows = std::min(all.outer, 128 * ceil_div(4 << 10, all.row_bytes));
  uintptr_t bits = uintptr_t(x.data);
  int64_t offset = 0;
  for (int i = 0; i < kParts; ++i) {
    const int64_t width = call.outputs[i].count(axis) * x.element_size();
    all.parts[i] = {call.outputs[i].as<uint8_t>(), offset, width};
    offset += width, bits |= uintptr_t(call.outputs[i].data) | width;
  }
  copy_runs(all, bits, call.stream, selected_tactic(call));
}
