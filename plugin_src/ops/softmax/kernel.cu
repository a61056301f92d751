// Softmax over the middle axis of [outer, length, inner], in float32. Bound by memory.
//
// `sharers` threads take a line together. One pass finds its maximum and sum, and a second, from the cache, writes it.
#include <cfloat>

#include "elementwise/team_place.cuh"

constexpr int kThreads = 256;

// The running maximum of an online softmax, and the sum of exponentials relative to it.
struct OnlineSoftmax {
  float top, sum;
  __device__ void merge(OnlineSoftmax other) {
    const float next = fmaxf(top, other.top);
    sum = sum * exponential(top - next) + other.sum * exponential(other.top - next), top = next;
  }
  __device__ static float exponential(float x) { return sizeof(T) == 4 ? expf(x) : fast_exp2(x * 1.44269504f); }
};

// With kWidth above 1, inner is 1. Neighbouring threads take `across` neighbouring lines.
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    softmax_kernel(const T* x, T* out, int64_t lines, int64_t length, Div64 inner, int across, int sharers) {
  __shared__ OnlineSoftmax partial[kThreads];
  const TeamPlace<kThreads> place(across, sharers);
  const int team = place.size, share = place.share;
  const int64_t line = blockIdx.x * int64_t(place.lines) + place.line;
  const auto [outer, column] = inner.divide(line);
  const int64_t start = outer * length * inner.value + column, end = line < lines ? length : 0;
  OnlineSoftmax all{-FLT_MAX, 0};
  wait_for_inputs();
#pragma unroll 4
  for (int64_t i = share * kWidth; i < end; i += sharers * kWidth) {
    const auto values = load_floats<kWidth>(x + start + i * inner.value);
    OnlineSoftmax part{all.top, 0};
    for (float value : values.at) part.top = fmaxf(part.top, value);
    for (float value : values.at) part.sum += OnlineSoftmax::exponential(value - part.top);
    all = {part.top, all.sum * OnlineSoftmax::exponential(all.top - part.top) + part.sum};
  }
  for (int step = across; step < min(team, 32); step *= 2) {
    all.merge({__shfl_xor_sync(~0u, all.top, step), __shfl_xor_sync(~0u, all.sum, step)});
  }
  if (team > 32) {
    partial[threadIdx.x] = all;
    __syncthreads();
    for (int step = 32; step < team; step += 32) all.merge(partial[threadIdx.x ^ step]);
  }
  const float inverse = 1.f / all.sum;
#pragma unroll 4
  for (int64_t i = share * kWidth; i < end; i += sharers * kWidth) {
    auto values = load_floats<kWidth>(x + start + i * inner.value);
    for (float& value : values.at) value = OnlineSoftmax::exponential(value - all.top) * inverse;
    store(out + start + i * inner.value, convert<T>(values));
  }
}

// This takes short contiguous lines that rule out vectors. Up to 32 threads hold one in registers, and read it once.
constexpr int kHeld = 8;

__global__ void __launch_bounds__(kThreads)
    short_softmax_kernel(const T* x, T* out, int64_t lines, int length, int sharers) {
  const TeamPlace<kThreads> place(1, sharers);
  const int64_t line = blockIdx.x * int64_t(place.lines) + place.line, start = line * length + place.share;
  const int left = line < lines ? length - place.share : 0;
  x += start, out += start;
  wait_for_inputs();
  float values[kHeld], top = -FLT_MAX, sum = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) values[i] = i * sharers < left ? float(x[i * sharers]) : -INFINITY;
  for (float value : values) top = fmaxf(top, value);
  for (int lanes = 1; lanes < sharers; lanes *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, lanes));
  for (float& value : values) sum += value = OnlineSoftmax::exponential(value - top);
  for (int lanes = 1; lanes < sharers; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  const float inverse = 1.f / sum;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (i * sharers < left) out[i * sharers] = T(values[i] * inverse);
  }
}

void launch(const Call& call) {
  const Tensor &x = call.x, &out = call.out;
  const int64_t length = x.dim(call.attrs.axis), inner = x.count(call.attrs.axis + 1), lines = x.count() / length;
  const bool wide = inner == 1 && aligned(16, x.data, out.data, length * sizeof(T));
  if (!wide && inner == 1 && length <= 32 * kHeld) {
    int sharers = 1;
    while (sharers * kHeld < length) sharers *= 2;
    const Grid grid{ceil_div(lines, kThreads / sharers), kThreads};
    return enqueue(short_softmax_kernel, grid, call.stream, x.as<T>(), out.as<T>(), lines, int(length), sharers);
  }
  with_width<16 / sizeof(T)>(wide, [&](auto width) {
    const Team team(inner, length / width.value, kThreads);
    enqueue(softmax_kernel<width.value>, {ceil_div(lines, kThreads / team.sharers), kThreads}, call.stream, x.as<T>(),
            out.as<T>(), lines, length, Div64(inner), team.across, team.sharers);
  });
}
