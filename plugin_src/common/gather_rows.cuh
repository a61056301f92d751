// out[row] = in[source(row)], for rows of any length in bytes. Bound by memory.
//
// A thread writes 16 aligned bytes, read in the widest units that the row length and the input's address allow.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// Calls `body` with a value of the widest type whose size divides all the pointers and byte counts.
template <class Body, class... Values>
void with_widest_unit(Body body, Values... values) {
  aligned(16, values...)  ? body(uint4{})
  : aligned(8, values...) ? body(uint2{})
  : aligned(4, values...) ? body(uint32_t{})
  : aligned(2, values...) ? body(uint16_t{})
                          : body(uint8_t{});
}

template <class Unit, int kUnits, class Source>
__global__ void __launch_bounds__(256)
    gather_rows_kernel(const Unit* in, Unit* out, int64_t count, Div64 length, const __grid_constant__ Source source) {
  const int64_t index = (blockIdx.x * int64_t(256) + threadIdx.x) * kUnits;
  const auto [first_row, column] = length.divide(index);
  int64_t row = first_row;
  const Unit* from = in + source(row) * length.value + column;
  wait_for_inputs();
  if (index >= count) return;
  Vec<Unit, kUnits> values;
  if (length.value >= kUnits && index + kUnits <= count) {  // at most two rows
    const int left = min(length.value - column, uint64_t(kUnits));
    const Unit* next = left < kUnits ? in + source(row + 1) * length.value - left : from;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) values[i] = (i < left ? from : next)[i];
    store(out + index, values);
    return;
  }
  for (int64_t i = index, left = length.value - column; i < min(index + kUnits, count); ++i, --left) {
    if (left == 0) from = in + source(++row) * length.value, left = length.value;
    out[i] = *from++;
  }
}

template <class Source>
void gather_rows(const void* in, void* out, int64_t rows, int64_t row_bytes, Source source, cudaStream_t stream) {
  with_widest_unit(
      [&](auto unit) {
        using Unit = decltype(unit);
        const int64_t length = row_bytes / sizeof(Unit), count = rows * length;
        with_width<16 / sizeof(Unit)>(aligned(16, out), [&](auto units) {
          enqueue(gather_rows_kernel<Unit, units.value, Source>, {ceil_div(count, 256 * units.value), 256}, stream,
                  static_cast<const Unit*>(in), static_cast<Unit*>(out), count, Div64(length), source);
        });
      },
      in, out, row_bytes);
}

}  // namespace pipeline
