// Joins kParts tensors of bytes, [outer, width], into rows [outer, sum of widths], in one launch. A block writes a
// contiguous piece of the result, and the kernel is bound by memory.
#include "layout/copy.cuh"

struct Parts {
  uint8_t* out;
  int64_t bytes;
  Div64 row_bytes;
  struct Part {
    const uint8_t* in;
    int64_t start, width;
  } parts[kParts];
  bool narrow = false;

  struct Cursor {
    const uint8_t* at;
    int left, part;
    int64_t row;
    __device__ bool narrow(const Parts& all) const { return all.narrow; }
    __device__ void next(const Parts& all) {
      if (++part == kParts) part = 0, ++row;
      left = min(all.parts[part].width, kLongRun), at = all.parts[part].in + row * all.parts[part].width;
    }
  };

  int64_t plan(int block_bytes) const { return ceil_div(bytes, block_bytes); }
  __device__ auto locator(int block_bytes) const {
    return [this, block_bytes](int byte) -> Chunk<Cursor> {
      const int64_t position = blockIdx.x * int64_t(block_bytes) + byte;
      const auto [row, column] = row_bytes.divide(position);
      const int index = item_at(parts, column);
      const Part& part = parts[index];
      const int64_t inside = column - part.start;
      const Cursor from{part.in + row * part.width + inside, int(min(part.width - inside, kLongRun)), index,
                        int64_t(row)};
      return {out + position, int(min(bytes - position, kLongRun)), from};
    };
  }
};

void launch(const Call& call) {
  const Tensor& out = call.out;
  Parts all{out.as<uint8_t>(), out.bytes(), out.count(call.attrs.axis) * out.element_size()};
  uintptr_t bits = uintptr_t(out.data);
  int64_t start = 0;
  for (int i = 0; i < kParts; ++i) {
    const int64_t width = call.inputs[i].count(call.attrs.axis) * out.element_size();
    all.parts[i] = {call.inputs[i].as<uint8_t>(), start, width};
    start += width, bits |= uintptr_t(call.inputs[i].data) | width, all.narrow |= width < 16;
  }
  copy_runs(all, bits, call.stream);
}
