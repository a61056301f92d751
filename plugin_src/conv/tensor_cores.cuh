// The convolution as a tensor-core product, filter [O, K] times samples [K, pixels], with no im2col buffer.
//
// The input is NHWC, so 8 channels of a pixel are one 16-byte load. K runs over segments, the channels that share a
// group and a deformable group; inside one, over blocks of channels, then taps, then chunks of 8 channels.
// A block tabulates its pixels' samples once for each deformable group. Then, 64 of K at a time, it gathers and blends
// the next samples into shared memory while it multiplies the last. The filter is packed in fragment order and goes
// from L2 straight to registers; a warp owns 32 output channels. Bound by the bandwidth of L1 and shared memory.
#pragma once

#include "common/mma.cuh"
#include "geometry.cuh"

struct Depth {
  int padded_channels, segment_channels, segments;  // segments in one group
  int chunks, steps;                                // in one segment
  Div32 block_chunks, slices, groups;
};

template <int kTiles_>
struct ConvTile {
  static constexpr int kTiles = kTiles_;  // of 8 pixels, for each warp
  static constexpr int kPixels = 8 * kTiles * (8 / kWarpsDown), kOutputs = 32 * kWarpsDown;
  static constexpr int kPasses = ceil_div(kPixels, 32), kOutPitch = kPixels + (kPixels % 16 ? 0 : 8);

  static size_t shared_bytes(int taps) {
    return std::max<size_t>(kPixels * (256 + 16 * taps), 2 * kOutputs * kOutPitch);
  }
};

struct alignas(16) Entry {
  int pixel, inside;
  T weights[4];
};

template <class Tile>
__global__ void __launch_bounds__(256)
    tensor_core_kernel(const __grid_constant__ Geometry g, const __grid_constant__ Depth d, const T* x,
                       const uint4* filter) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  constexpr int kPixels = Tile::kPixels, kCorners = Geometry::kCorners;
  extern __shared__ __align__(128) uint8_t memory[];
  Entry* table = reinterpret_cast<Entry*>(memory + 256 * kPixels);
  const auto [rest, slice] = d.slices.divide(blockIdx.x);
  const auto [tile, group] = d.groups.divide(rest);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = threadIdx.x % 8, gatherer = threadIdx.x / 8;
  const int first_output = warp % kWarpsDown * 32, first_pixel = warp / kWarpsDown * 8 * Tile::kTiles;
  const int64_t origin = int64_t(tile) * kPixels, first_image = g.plane.quotient(origin);
  const int total_steps = d.segments * d.steps;
  x += first_image * g.height * g.width * d.padded_channels;
  filter += ((int64_t(group) * d.slices.value + slice) * kWarpsDown + warp % kWarpsDown) * total_steps * 256 + lane;

  uint4 weights[4][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) weights[i / 2][i % 2] = __ldg(filter + 32 * i);
  float sums[2][Tile::kTiles][4] = {};
  Vec<Pair, 4> corners[Tile::kPasses][kCorners];
  Vec<T, 4> blend[Tile::kPasses];
  wait_for_inputs();

  const auto each_pass = [&](auto body) {
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      if (kPixels % 32 == 0 || 32 * pass + gatherer < kPixels) body(pass, 32 * pass + gatherer);
    }
  };
  const auto gather = [&](const T* segment, int step) {
    const auto [run, inside] = d.block_chunks.divide(8 * step + chunk);
    const auto [block, tap] = g.taps.divide(run);
    const T* from = segment + (block * d.block_chunks.value + inside) * 8;
    const int real = 8 * step + chunk < d.chunks ? 15 : 0, row = tap * kPixels;
    each_pass([&](int pass, int pixel) {
      const Entry entry = table[row + pixel];
      const T* at = from + int64_t(entry.pixel) * d.padded_channels;
      blend[pass] = load<4>(entry.weights);
#pragma unroll
      for (int c = 0; c < kCorners; ++c) {
        uint4 bits{};
        if ((entry.inside & real) >> c & 1)
          bits = *reinterpret_cast<const uint4*>(at + (c / 2 * g.width + c % 2) * d.padded_channels);
        reinterpret_cast<uint4&>(corners[pass][c]) = bits;
      }
    });
  };
  const auto deposit = [&](int buffer) {
    each_pass([&](int pass, int pixel) {
      Vec<Pair, 4> value = corners[pass][0];
      if constexpr (kDeformable) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const Pair weight{blend[pass][i / 4], blend[pass][i / 4]}, corner = corners[pass][i / 4][i % 4];
          value[i % 4] = i < 4 ? __hmul2(corner, weight) : __hfma2(corner, weight, value[i % 4]);
        }
      }
      store(reinterpret_cast<Pair*>(memory + (buffer * kPixels + pixel) * 128 + (chunk ^ pixel % 8) * 16), value);
    });
  };

  for (int segment = 0, done = 0, tabulated = -1; segment < d.segments; ++segment) {
    const int channel = (group * d.segments + segment) * d.segment_channels;
    if (const int owner = channel / (g.channels / g.deformable_groups); owner != tabulated) {
      tabulated = owner;
#pragma unroll 3
      for (int i = threadIdx.x; i < kPixels * g.taps.value; i += 256) {
        const int64_t pixel = min(origin + i % kPixels, g.pixels - 1);
        const Sample s = g.sample(pixel, owner, i / kPixels);
        const int image = g.plane.quotient(pixel) - first_image;
        table[i] = {s.inside ? (image * g.height + s.y) * g.width + s.x : 0,
                    s.inside,
                    {T(s.weights[0]), T(s.weights[1]), T(s.weights[2]), T(s.weights[3])}};
      }
      __syncthreads();
    }
    gather(x + channel, 0);
    for (int step = 0; step < d.steps; ++step, ++done) {
      deposit(done % 2);
      __syncthreads();
      if (step + 1 < d.steps) gather(x + channel, step + 1);
      const uint8_t* rows = memory + (done % 2 * kPixels + first_pixel + lane % 8) * 128;
      const uint4* next = filter + min(done + 1, total_steps - 1) * 256;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int j = 0; j < Tile::kTiles; ++j) {
          uint32_t b[4];
          load_matrices(b, rows + j * 1024 + ((4 * half + lane / 8) ^ lane % 8) * 16);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint4 w = weights[2 * half + i / 2][i % 2];
            mma<T>(sums[i % 2][j], {w.x, w.y, w.z, w.w}, b[i / 2 * 2], b[i / 2 * 2 + 1]);
          }
        }
#pragma unroll
        for (int i = 4 * half; i < 4 * half + 4; ++i) weights[i / 2][i % 2] = __ldg(next + 32 * i);
      }
    }
  }

  // Through shared memory, so that a warp writes neighbouring pixels of one channel.
  __syncthreads();
  auto* staged = reinterpret_cast<T(*)[Tile::kOutPitch]>(memory);
  const int outputs = g.out_channels / g.groups, count = min(outputs - int(slice) * Tile::kOutputs, Tile::kOutputs);
  const int first_channel = group * outputs + slice * Tile::kOutputs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first_output + 8 * i + lane / 4;
    const float bias = g.bias && output < count ? float(g.bias[first_channel + output]) : 0.f;
#pragma unroll
    for (int j = 0; j < Tile::kTiles; ++j) {
      const float* pair = &sums[i / 2][j][i % 2 * 2];
      reinterpret_cast<uint32_t&>(staged[output][first_pixel + 8 * j + lane % 4 * 2]) =
          pack<T>(pair[0] + bias, pair[1] + bias);
    }
  }
  __syncthreads();
  const auto write = [&](auto width) {
    constexpr int kWidth = width.value, kAcross = kPixels / kWidth, kDown = 256 / kAcross;
    const int pixel = threadIdx.x % kAcross * kWidth;
    if (threadIdx.x >= kAcross * kDown || origin + pixel >= g.pixels) return;
    T* to = g.result(origin + pixel) + first_channel * g.plane.value;
#pragma unroll 4
    for (int output = threadIdx.x / kAcross; output < count; output += kDown) {
      store(to + output * g.plane.value, load<kWidth>(&staged[output][pixel]));
    }
  };
  g.plane.value % 4 == 0 && uintptr_t(g.out) % 8 == 0 ? write(Int<4>{}) : write(Int<1>{});
}

// Runs the tile with this index or, if it is negative, the one that should be fastest.
template <int... kTiles>
struct ConvTiles {
  static constexpr int kCount = sizeof...(kTiles);

  template <class Tile>
  static double cost(const Geometry& g, const Depth& d) {
    if (Tile::shared_bytes(g.taps.value) > device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) return 1e30;
    const int64_t blocks = ceil_div(g.pixels, Tile::kPixels) * g.groups * d.slices.value;
    return ceil_div(blocks, sm_count()) * (400. + Tile::kPixels * (kWarpsDown + 1 + Geometry::kCorners));
  }
  template <class Tile>
  static void start(const Geometry& g, const Depth& d, const T* x, const uint4* filter, cudaStream_t stream) {
    const int64_t blocks = ceil_div(g.pixels, Tile::kPixels) * g.groups * d.slices.value;
    enqueue(tensor_core_kernel<Tile>, {blocks, 256, Tile::shared_bytes(g.taps.value)}, stream, g, d, x, filter);
  }
  static void run(const Geometry& g, const Depth& d, const T* x, const uint4* filter, int index, cudaStream_t stream) {
    const double costs[] = {cost<ConvTile<kTiles>>(g, d)...};
    void (*const starts[])(const Geometry&, const Depth&, const T*, const uint4*,
                           cudaStream_t) = {start<ConvTile<kTiles>>...};
    if (index < 0 || index >= kCount || costs[index] == 1e30) index = std::min_element(costs, costs + kCount) - costs;
    starts[index](g, d, x, filter, stream);
  }
};

using Tiles =
    std::conditional_t<kWarpsDown == 8, ConvTiles<2, 3, 4, 6, 8, 10, 12>,
                       std::conditional_t<kWarpsDown == 4, ConvTiles<1, 2, 4, 6, 8>,
                                          std::conditional_t<kWarpsDown == 2, ConvTiles<1, 2, 3, 4>, ConvTiles<1, 2>>>>;
