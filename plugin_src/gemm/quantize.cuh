// Quantises a GEMM's operand into 8-bit rows that are contiguous along K, padded with zeros, with a scale for each row.
// A group of lanes takes a row, and the kernels are bound by memory.
#pragma once

#include "layout/transpose.cuh"

namespace pipeline {

// A stack of matrices [rows, k], or [k, rows] if `transposed`.
template <class In>
struct Unquantized {
  const In* data;
  int64_t matrices, rows, k;
  bool transposed = false;
  float fixed_scale = 0;  // or else each row gets its own
};

template <class Q, class In>
__device__ Q quantize(In value, float scale) {
  if constexpr (std::is_same_v<In, Q>) {
    return value;
  } else {
    return convert<Q>(Vec<float, 1>{float(value) / scale})[0];
  }
}

// kLanes lanes take a row. The second pass reads it from the cache.
template <int kWidth, int kLanes, class In, class Q>
__global__ void __launch_bounds__(128) quantize_rows_kernel(const __grid_constant__ Unquantized<In> in, Q* out,
                                                            float* scales, Div64 out_rows, int64_t pitch) {
  const int64_t index = blockIdx.x * int64_t(128 / kLanes) + threadIdx.x / kLanes;
  const auto [matrix, row] = out_rows.divide(index);
  const int64_t source = matrix * in.rows + row, length = matrix < in.matrices && row < in.rows ? in.k : 0;
  const int first = threadIdx.x % kLanes * kWidth;
  const In* from = in.data + source * in.k;
  const bool dynamic = sizeof(In) > 1 && in.fixed_scale == 0;
  wait_for_inputs();
  RowScale<Q> scale;
  if (dynamic) {
#pragma unroll 4
    for (int64_t i = first; i < length; i += kLanes * kWidth) {
      for (float value : load_floats<kWidth>(from + i).at) scale.add(value);
    }
    scale.template finish<kLanes>();
    if (length && first == 0) scales[source] = scale.value;
  }
  if (matrix >= in.matrices) return;
#pragma unroll 4
  for (int64_t i = first; i < pitch; i += kLanes * kWidth) {
    Vec<Q, kWidth> results{};
    if (i < length) {
      const auto values = load<kWidth>(from + i);
      if (dynamic) {
        results = scale.quantize(convert<float>(values));
      } else {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) results[e] = quantize<Q>(values[e], in.fixed_scale);
      }
    }
    store(out + index * pitch + i, results);
  }
}

// Finds the scales of a transposed operand. A block takes 32 of its columns.
template <class In, class Q>
__global__ void __launch_bounds__(1024)
    column_scales_kernel(const __grid_constant__ Unquantized<In> in, float* scales) {
  __shared__ float tops[32][33];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t first = blockIdx.x * int64_t(32), index = min(first + lane, in.matrices * in.rows - 1);
  const In* from = in.data + index / in.rows * in.rows * in.k + index % in.rows;
  RowScale<Q> scale;
  wait_for_inputs();
#pragma unroll 8
  for (int64_t i = warp; i < in.k; i += 32) scale.add(float(from[i * in.rows]));
  tops[warp][lane] = scale.top;
  __syncthreads();
  scale.top = tops[lane][warp];
  scale.template finish<32>();
  if (lane == 0 && first + warp < in.matrices * in.rows) scales[first + warp] = scale.value;
}

template <class Q>
struct QuantizeColumn {
  const float* scales;
  int64_t columns;
  float fixed_scale;
  template <class In>
  __device__ Q operator()(In value, int64_t matrix, int64_t column) const {
    return quantize<Q>(value, fixed_scale ? fixed_scale : scales[matrix * columns + column]);
  }
};

// `out` is [matrices, out_rows, pitch], where pitch is a multiple of 16. `scales` is [matrices, rows].
template <class In, class Q>
void quantize_rows(const Unquantized<In>& in, Q* out, float* scales, int64_t out_rows, int64_t pitch,
                   cudaStream_t stream) {
  if (in.transposed) {
    if (in.fixed_scale == 0) {
      enqueue(column_scales_kernel<In, Q>, {ceil_div(in.matrices * in.rows, 32), 1024}, stream, in, scales);
    }
    return transpose(in.data, out, Transposition::stack(in.matrices, in.k, in.rows, out_rows, pitch), stream,
                     QuantizeColumn<Q>{scales, in.rows, in.fixed_scale});
  }
  with_width<8>(aligned(8, in.k) && aligned(16, in.data), [&](auto width) {
    const auto start = [&](auto lanes) {
      enqueue(quantize_rows_kernel<decltype(width)::value, lanes.value, In, Q>,
              {ceil_div(in.matrices * out_rows, 128 / lanes.value), 128}, stream, in, out, scales, Div64(out_rows),
              pitch);
    };
    in.k <= 16 * width.value   ? start(Int<4>{})
    : in.k <= 32 * width.value ? start(Int<8>{})
    : in.k <= 64 * width.value ? start(Int<16>{})
                               : start(Int<32>{});
  });
}

}  // namespace pipeline
