// Joins kParts tensors of bytes, [outer, width], into rows [outer, sum of widths], in one launch.
#include "common/copy.cuh"

struct Parts {
  uint8_t* out;
  int64_t bytes;
  Div64 row_bytes;
  struct Part {
    const uint8_t* in;
    int64_t start, width;
  } parts[kParts];

  struct Cursor {
    const uint8_t* at;
    int64_t left, row;
    int part;
    __device__ void next(const Parts& all) {
      if (++part == kParts) part = 0, ++row;
      left = all.parts[part].width, at = all.parts[part].in + row * left;
    }
  };
  __device__ auto locator(int64_t, int) const {
    return [this](int64_t chunk) { return locate(chunk); };
  }
  __device__ Chunk<Cursor> locate(int64_t chunk) const {
    const auto [row, column] = row_bytes.divide(16 * chunk);
    const int index = item_at(parts, column);
    const Part& part = parts[index];
    const int64_t inside = column - part.start;
    const Cursor from{part.in + row * part.width + inside, part.width - inside, int64_t(row), index};
    return {out + 16 * chunk, chunk_bytes(bytes - 16 * chunk), from};
  }
};

void launch(const Call& call) {
  const Tensor& out = call.outputs[0];
  Parts all{out.as<uint8_t>(), out.bytes(), out.count(call.attrs.axis) * out.element_size()};
  uintptr_t bits = uintptr_t(out.data);
  int64_t start = 0, shortest = all.bytes;
  for (int i = 0; i < kParts; ++i) {
    const int64_t width = call.inputs[i].count(call.attrs.axis) * out.element_size();
    all.parts[i] = {call.inputs[i].as<uint8_t>(), start, width};
    start += width, bits |= uintptr_t(call.inputs[i].data) | width, shortest = std::min(shortest, width);
  }
  copy_runs(all, ceil_div(all.bytes, 16), bits, shortest, call.stream);
}
