// The mean over neighbouring axes, seen as the middle one of [outer, length, inner]. Bound by memory.
//
// A block takes up to 32 vectors of `inner`; its other threads share out `length`, and add up in shared memory.
#include "common/device.cuh"

constexpr int kThreads = 256, kTogether = 8;  // loads in flight

template <int kWidth>
__global__ void __launch_bounds__(kThreads) mean_kernel(const T* x, T* out, int64_t outputs, int64_t length,
                                                        Div64 inner, int across, int sharers, float weight) {
  __shared__ Vec<float, kWidth> partial[kThreads];
  const int share = threadIdx.x / across % sharers, group = threadIdx.x / (across * sharers);
  const int64_t index =
      ((blockIdx.x * int64_t(kThreads / (across * sharers)) + group) * across + threadIdx.x % across) * kWidth;
  const auto [outer, column] = inner.divide(index);
  Vec<float, kWidth> sum{};
  wait_for_inputs();
  if (index < outputs) {
    for (int64_t first = share; first < length; first += kTogether * sharers) {
      Vec<T, kWidth> held[kTogether] = {};
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (const int64_t row = first + i * sharers; row < length)
          held[i] = load<kWidth>(x + (outer * length + row) * inner.value + column);
      }
#pragma unroll
      for (int i = 0; i < kTogether * kWidth; ++i) sum[i % kWidth] += float(held[i / kWidth][i % kWidth]);
    }
  }
  for (int half = sharers / 2; half > 0; half /= 2) {
    if (share >= half && share < 2 * half) partial[threadIdx.x] = sum;
    __syncthreads();
    if (share < half) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) sum[e] += partial[threadIdx.x + half * across][e];
    }
  }
  if (share > 0 || index >= outputs) return;
  for (float& value : sum.at) value *= weight;
  store(out + index, convert<T>(sum));
}

void launch(const Call& call) {
  const Tensor &x = call.inputs[0], &out = call.outputs[0];
  const int64_t length = x.count(call.attrs.first, call.attrs.last + 1), inner = x.count(call.attrs.last + 1);
  with_width<16 / sizeof(T)>(aligned(16, x.data, out.data, inner * sizeof(T)), [&](auto width) {
    const Team team(inner / width.value, length, kThreads);
    enqueue(mean_kernel<width.value>, {ceil_div(out.count() / width.value, kThreads / team.sharers), kThreads},
            call.stream, x.as<T>(), out.as<T>(), out.count(), length, Div64(inner), team.across, team.sharers,
            1.f / length);
  });
}
