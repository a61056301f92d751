// out = x * Gate(second(Hidden(first(mean(x))))), for x [N, ..., kChannels] and its mean over each image's pixels.
// `Hidden` and `Gate` are generated activations, and both layers' weights are [kHidden, kChannels].
//
// A block takes one slice of the channels, for one part of an image's pixels. In the first launch it sums them and, as
// the first layer is linear, applies it to that sum. In the second it adds up those terms, works out its own channels'
// gates, and scales its pixels. A large map is bound by memory, and a small one by the latency of the two launches.
#include <cmath>

#include "layout/guarded.cuh"

// A row of kLanes threads covers the slice, with 8 channels each. The rows take pixels, or hidden values, in turn.
constexpr int kThreads = 128, kLanes = kChannels > 32 ? 8 : 4, kRows = kThreads / kLanes;
constexpr int kSlices = ceil_div(kChannels, 8 * kLanes), kPasses = ceil_div(kHidden, kRows);
constexpr int kTogether = 4;  // the pixels that a thread loads at once
constexpr int kBlocksPerSm = 8, kMostParts = 128;
constexpr double kTermsPerPixel = 28;  // a block adds up about this many terms in the time that a pixel takes it

struct Excitation {
  const T *x, *first_weight, *first_bias, *second_weight, *second_bias;
  T* out;
  float* terms;  // [image, kHidden, part, slice]
  int64_t area;
  float inverse_area;
  Div32 parts;
};

using Channels = Guarded<T, 8>;

template <bool kWide>
struct Thread {
  const Excitation& p;
  int image, part, slice, row = threadIdx.x / kLanes, channel;

  __device__ explicit Thread(const Excitation& p) : p(p), slice(blockIdx.x % kSlices) {
    const auto [quotient, remainder] = p.parts.divide(blockIdx.x / kSlices);
    image = quotient, part = remainder, channel = (slice * kLanes + threadIdx.x % kLanes) * 8;
  }
  // Returns the thread's channels in one row of a matrix with `rows` rows, or zeros outside it.
  __device__ Channels read(const T* matrix, int64_t index, int64_t rows) const {
    const bool inside = index < rows && channel < kChannels;
    const T* from = matrix + index * kChannels + channel;
    if constexpr (kWide) return Channels(from, inside);
    Channels values;
#pragma unroll
    for (int e = 0; e < 8 && inside; ++e) reinterpret_cast<T*>(&values)[e] = from[e];
    return values;
  }
  __device__ int64_t first_pixel() const { return part * kRows * kTogether + row; }
  __device__ int64_t pixel_step() const { return p.parts.value * kRows * kTogether; }
  __device__ void read_pixels(Channels (&pixels)[kTogether], int64_t first) const {
#pragma unroll
    for (int i = 0; i < kTogether; ++i) pixels[i] = read(p.x + image * p.area * kChannels, first + i * kRows, p.area);
  }
  __device__ void prefetch_weights(const T* weight) const {
    for (int hidden = row; hidden < kHidden && channel < kChannels; hidden += kRows)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(weight + hidden * kChannels + channel));
  }
  __device__ float* terms_of(int hidden) const {
    return p.terms + (int64_t(image) * kHidden + hidden) * p.parts.value * kSlices;
  }
};

// Gives each thread `finish(sum)` for the sums of its 8 values over all the rows. Thread i finishes channel i of the
// slice.
template <class Finish>
__device__ Vec<float, 8> sum_over_rows(const Vec<float, 8>& values, Finish finish) {
  __shared__ __align__(16) float terms[kRows][8 * kLanes], sums[8 * kLanes];
  store(&terms[threadIdx.x / kLanes][threadIdx.x % kLanes * 8], values);
  __syncthreads();
  if (threadIdx.x < 8 * kLanes) {
    float sum = 0;
#pragma unroll
    for (const auto& row : terms) sum += row[threadIdx.x];
    sums[threadIdx.x] = finish(sum);
  }
  __syncthreads();
  return load<8>(&sums[threadIdx.x % kLanes * 8]);
}

template <bool kWide>
__global__ void __launch_bounds__(kThreads, kWide ? kBlocksPerSm : 1)
    squeeze_kernel(const __grid_constant__ Excitation p) {
  const Thread<kWide> own(p);
  own.prefetch_weights(p.first_weight);
  wait_for_inputs();
  Vec<float, 8> sums{};
  for (int64_t first = own.first_pixel(); first < p.area; first += own.pixel_step()) {
    Channels pixels[kTogether];
    own.read_pixels(pixels, first);
#pragma unroll
    for (const Channels& pixel : pixels) {
      const auto values = pixel.floats();
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[e] += values[e];
    }
  }
  sums = sum_over_rows(sums, [&](float sum) { return sum * p.inverse_area; });
#pragma unroll 4
  for (int pass = 0; pass < kPasses; ++pass) {
    const int hidden = pass * kRows + own.row;
    const auto weights = own.read(p.first_weight, hidden, kHidden).floats();
    float term = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) term += weights[e] * sums[e];
    term = lanes_sum<kLanes>(term);
    if (hidden < kHidden && threadIdx.x % kLanes == 0) own.terms_of(hidden)[own.part * kSlices + own.slice] = term;
  }
}

template <bool kWide>
__global__ void __launch_bounds__(kThreads, kWide ? kBlocksPerSm : 1)
    excite_kernel(const __grid_constant__ Excitation p) {
  const Thread<kWide> own(p);
  own.prefetch_weights(p.second_weight);
  wait_for_inputs();
  Channels pixels[kTogether];
  own.read_pixels(pixels, own.first_pixel());
  const T bias = p.second_bias ? p.second_bias[min(own.slice * 8 * kLanes + threadIdx.x, kChannels - 1)] : T(0.f);
  Vec<float, 8> gates{};
#pragma unroll 3
  for (int pass = 0; pass < kPasses; ++pass) {
    const int hidden = min(pass * kRows + own.row, kHidden - 1);
    const auto weights = own.read(p.second_weight, hidden, kHidden).floats();
    const float offset = p.first_bias ? float(p.first_bias[hidden]) : 0.f;
    float sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x % kLanes; i < p.parts.value * kSlices; i += kLanes) sum += own.terms_of(hidden)[i];
    const float value = Hidden::apply(lanes_sum<kLanes>(sum) + offset, 0);
#pragma unroll
    for (int e = 0; e < 8; ++e) gates[e] += pass * kRows + own.row < kHidden ? weights[e] * value : 0.f;
  }
  gates = sum_over_rows(gates, [&](float sum) { return Gate::apply(sum + float(bias), 0); });

  for (int64_t first = own.first_pixel(); first < p.area && own.channel < kChannels;) {
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * kRows >= p.area) break;
      auto values = pixels[i].floats();
#pragma unroll
      for (int e = 0; e < 8; ++e) values[e] *= gates[e];
      T* to = p.out + (own.image * p.area + first + i * kRows) * kChannels + own.channel;
      if constexpr (kWide) store_global(to, convert<T>(values));
#pragma unroll
      for (int e = 0; e < 8 && !kWide; ++e) to[e] = T(values[e]);
    }
    own.read_pixels(pixels, first += own.pixel_step());
  }
}

// This bounds the number of blocks, and grows with the batch.
size_t workspace_size(const Call& call) {
  return (call.x.dim(0) * kSlices + kBlocksPerSm * sm_count()) * kHidden * sizeof(float);
}

void launch(const Call& call) {
  if (call.x.count() == 0) return;
  Excitation p{call.x.as<T>(),
               call.first_weight.as<T>(),
               call.first_bias.as<T>(),
               call.second_weight.as<T>(),
               call.second_bias.as<T>(),
               call.out.as<T>(),
               static_cast<float*>(call.workspace)};
  p.area = call.x.count(1) / kChannels, p.inverse_area = 1.f / p.area;
  // Every block of the second launch adds up the terms of all the parts. This many balance that against its pixels.
  const int64_t balanced = std::ceil(std::sqrt(kTermsPerPixel * p.area / (kSlices * kPasses * kRows)));
  const int64_t whole = call.x.dim(0) * kSlices;
  const int64_t most = std::min<int64_t>({ceil_div(p.area, kRows * kTogether), balanced, kMostParts});
  p.parts = std::clamp<int64_t>(kBlocksPerSm * sm_count() / whole, 1, most);
  const Grid grid{whole * p.parts.value, kThreads};
  const bool wide = aligned(16, p.x, p.out, p.first_weight, p.second_weight);
  enqueue(wide ? squeeze_kernel<true> : squeeze_kernel<false>, grid, call.stream, p);
  enqueue(wide ? excite_kernel<true> : excite_kernel<false>, grid, call.stream, p);
}
