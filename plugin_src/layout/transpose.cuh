// out[matrix][column][row] = f(in[matrix][row][column], matrix, column), through 64 x 64 tiles in shared memory.
// Bound by memory. Past the input's rows and columns, the output is padded with zeros.
#pragma once

#include "layout/strides.cuh"

namespace pipeline {

struct Transposition {
  int64_t rows, columns, in_pitch;           // of the input
  int64_t out_rows, out_columns, out_pitch;  // what is written: at least `columns` by `rows`
  int64_t matrices = 1;
  Strides<2> starts;  // of each matrix, in the input and the output

  // A stack of contiguous matrices.
  static Transposition stack(int64_t matrices, int64_t rows, int64_t columns, int64_t out_rows, int64_t out_columns) {
    Transposition t{rows, columns, columns, out_rows, out_columns, out_columns, matrices};
    t.starts.add_outer_axis(matrices, {rows * columns, out_rows * out_columns});
    return t;
  }
};

struct Unchanged {
  template <class T>
  __device__ T operator()(T value, int64_t, int64_t) const {
    return value;
  }
};

// A thread reads kRead neighbouring elements at once, and writes kWrite.
template <int kRead, int kWrite, class In, class Out, class F>
__global__ void __launch_bounds__(256)
    transpose_kernel(const In* in, Out* out, const __grid_constant__ Transposition t, Div32 across, Div32 down, F f) {
  __shared__ Out tile[64][64 + (sizeof(Out) < 4 ? 4 / sizeof(Out) : 1)];
  const auto [rest, tile_x] = across.divide(blockIdx.x);
  const auto [matrix, tile_y] = down.divide(rest);
  const int64_t first_row = 64 * int64_t(tile_y), first_column = 64 * int64_t(tile_x);
  int64_t starts[2];
  t.starts.offsets(matrix, starts);
  wait_for_inputs();
  constexpr int kReads = 16 / kRead;
  const int x = threadIdx.x % (64 / kRead) * kRead, y = threadIdx.x / (64 / kRead);
  const auto inside = [&](int i) { return first_row + y + i * 4 * kRead < t.rows && first_column + x < t.columns; };
  Vec<In, kRead> values[kReads];
#pragma unroll
  for (int i = 0; i < kReads; ++i) {
    if (inside(i))
      values[i] = load<kRead>(in + starts[0] + (first_row + y + i * 4 * kRead) * t.in_pitch + first_column + x);
  }
#pragma unroll
  for (int i = 0; i < kReads * kRead; ++i) {
    const int e = i % kRead;
    tile[y + i / kRead * 4 * kRead][x + e] =
        inside(i / kRead) ? f(values[i / kRead][e], matrix, first_column + x + e) : Out{};
  }
  __syncthreads();
#pragma unroll
  for (int i = threadIdx.x; i < 64 * 64 / kWrite; i += 256) {
    const int row = i % (64 / kWrite) * kWrite, column = i / (64 / kWrite);
    Vec<Out, kWrite> results;
#pragma unroll
    for (int e = 0; e < kWrite; ++e) results[e] = tile[row + e][column];
    if (first_column + column < t.out_rows && first_row + row < t.out_columns) {
      store_global(out + starts[1] + (first_column + column) * t.out_pitch + first_row + row, results);
    }
  }
}

template <class In, class Out, class F = Unchanged>
void transpose(const In* in, Out* out, const Transposition& t, cudaStream_t stream, F f = {}) {
  const int64_t across = ceil_div(t.out_rows, 64), down = ceil_div(t.out_columns, 64);
  // Every matrix starts at a multiple of its side's row length.
  with_width<4>(aligned(4, t.columns, t.in_pitch) && aligned(4 * sizeof(In), in), [&](auto read) {
    with_width<4>(aligned(4, t.out_columns, t.out_pitch) && aligned(4 * sizeof(Out), out), [&](auto write) {
      enqueue(transpose_kernel<decltype(read)::value, write.value, In, Out, F>, {t.matrices * across * down, 256},
              stream, in, out, t, Div32(across), Div32(down), f);
    });
  });
}

}  // namespace pipeline
