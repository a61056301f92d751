// The convolution as a tensor-core product, filter [O, K] times samples [K, pixels], with no im2col buffer.
//
// The input is NHWC, so 8 channels of a pixel are one 16-byte load. Each image ends in a pixel of zeros, which
// stands for everything outside it. K runs over segments, the channels that share a
// group and a deformable group; inside one, over blocks of channels, then taps, then chunks of 8 channels.
// A block tabulates its pixels' samples once for each deformable group. Then, 64 of K at a time, it gathers and blends
// the next samples into shared memory while it multiplies the last. The filter is packed in fragment order and goes
// from L2 straight to registers; a warp owns 32 output channels. On Hopper the product runs behind the gathers, and a
// cluster of blocks can split K when there are too few pixels to fill the GPU. Bound by the bandwidth of L1 and shared
// memory.
//
// On a small map, the launch that makes the NHWC input costs as much as a third of the product. There, a block can read
// the NCHW input itself, and keep the channels that it needs in shared memory: a slab.
#pragma once

#include <cooperative_groups.h>

#include "common/mma.cuh"
#include "common/transpose.cuh"
#if PIPELINE_HOPPER
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "common/hopper.cuh"
#endif
#include "geometry.cuh"

struct Depth {
  int padded_channels, segment_channels, segments;  // segments in one group
  int chunks, steps;                                // in one segment
  Div32 block_chunks, slices, groups, splits;

  // The most chunks of a pixel that one split reads in one segment.
  int slab_chunks(int taps) const {
    const int span = taps * block_chunks.value, share = 8 * ceil_div(segments * steps, int(splits.value));
    const bool whole_blocks = segments * chunks == share * splits.value && share % span == 0;
    return std::min<int>((ceil_div(share, span) + !whole_blocks) * block_chunks.value, segment_channels / 8);
  }
};

// Copies `pitch` chunks of channels, from `channel` on, out of NCHW images into NHWC. An image's area is a multiple
// of 4.
__device__ inline void fill_slab(Vec<T, 8>* slab, Div32 pitch, const Geometry& g, const T* x, int images, int channel) {
  const uint32_t area = g.height * g.width;
  for (int image = 0; image < images; ++image, x += int64_t(g.channels) * area, slab += (area + 1) * pitch.value) {
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < area / 4 * pitch.value; i += 256) {
      const auto [quad, chunk] = pitch.divide(i);
      Vec<T, 4> rows[8];
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const int from = channel + 8 * chunk + c;
        reinterpret_cast<uint2&>(rows[c]) =
            from < g.channels ? reinterpret_cast<const uint2*>(x + int64_t(from) * area)[quad] : uint2{};
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        Vec<T, 8> pixel;
#pragma unroll
        for (int c = 0; c < 8; ++c) pixel[c] = rows[c][e];
        slab[(4 * quad + e) * pitch.value + chunk] = pixel;
      }
    }
    for (uint32_t i = threadIdx.x; i < pitch.value; i += 256) slab[area * pitch.value + i] = {};
  }
}

// The blocks that split K form a cluster. Each adds up a share of the outputs, from sums that the others send it.
struct Splits {
  int count;

  __device__ explicit Splits(int count) : count(count) {
#if __CUDA_ARCH__ == 900
    if (count > 1) asm volatile("barrier.cluster.arrive.relaxed;");
#endif
  }
  __device__ void wait_until_all_have_started() const {
#if __CUDA_ARCH__ == 900
    if (count > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }
  __device__ void send(int rank, float* to, const float* pair) const {
#if __CUDA_ARCH__ == 900
    if (count > 1) to = cooperative_groups::this_cluster().map_shared_rank(to, rank);
#endif
    *reinterpret_cast<float2*>(to) = {pair[0], pair[1]};
  }
  __device__ void sync() const {
#if __CUDA_ARCH__ == 900
    if (count > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }
};

template <int kTiles_, bool kSlab_ = false>
struct ConvTile {
  static constexpr bool kSlab = kSlab_;
  static constexpr int kTiles = kTiles_;  // of 8 pixels, for each warp
  static constexpr int kPixels = 8 * kTiles * (8 / kWarpsDown), kOutputs = 32 * kWarpsDown;
  static constexpr int kPasses = ceil_div(kPixels, 32), kOutPitch = kPixels + (kPixels % 16 ? 0 : 8);

  // With splits, sums arrive while a block may still be sampling, so they cannot reuse its memory.
  __host__ __device__ static int sampling_bytes(int taps) { return kPixels * (256 + (kDeformable ? 24 : 4) * taps); }
  __host__ __device__ static int slab_offset(int taps, int splits) {
    const int sampling = sampling_bytes(taps), sums = 4 * kOutputs * kOutPitch;
    return splits > 1 ? sampling + sums : sampling > sums ? sampling : sums;
  }
  static int64_t slab_bytes(const Geometry& g, const Depth& d) {
    const int64_t plane = g.plane.value, straddled = ceil_div(kPixels, plane) + (plane % kPixels != 0);
    const int64_t images = std::min(g.pixels / plane, straddled);
    return kSlab ? images * (g.height * g.width + 1) * 16 * d.slab_chunks(g.taps.value) : 0;
  }
  static size_t shared_bytes(const Geometry& g, const Depth& d) {
    return slab_offset(g.taps.value, d.splits.value) + slab_bytes(g, d);
  }
};

template <class Tile>
__global__ void __launch_bounds__(256)
    tensor_core_kernel(const __grid_constant__ Geometry g, const __grid_constant__ Depth d, const T* x,
                       const uint4* filter, Div32 pixel_chunks) {
  using Pair = pipeline::Pair<T>;
  constexpr int kPixels = Tile::kPixels, kCorners = Geometry::kCorners;
  extern __shared__ __align__(1024) uint8_t memory[];
  // For each tap and pixel, where its corners are, in chunks from x, and their weights.
  auto* places = reinterpret_cast<Vec<uint32_t, kCorners>*>(memory + 256 * kPixels);
  auto* blends = reinterpret_cast<Vec<T, 4>*>(places + kPixels * g.taps.value);
  const auto [cluster, split] = d.splits.divide(blockIdx.x);
  const Splits splits(d.splits.value);
  const auto [rest, slice] = d.slices.divide(cluster);
  const auto [tile, group] = d.groups.divide(rest);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = threadIdx.x % 8, gatherer = threadIdx.x / 8;
  const int first_output = warp % kWarpsDown * 32, first_pixel = warp / kWarpsDown * 8 * Tile::kTiles;
  const int64_t origin = int64_t(tile) * kPixels, first_image = g.plane.quotient(origin);
  const int total_steps = d.segments * d.steps;
  const uint32_t area = g.height * g.width;
  x += first_image * (Tile::kSlab ? int64_t(area) * g.channels : int64_t(area + 1) * d.padded_channels);
  filter += ((int64_t(group) * d.slices.value + slice) * kWarpsDown + warp % kWarpsDown) * total_steps * 256 + lane;

  const int begin = d.splits.quotient(split * total_steps), end = d.splits.quotient((split + 1) * total_steps);
  using Weights = uint32_t[8][4];  // of one step: for each 16 of K, two tiles of outputs
  Weights even, odd;
  const auto fetch_weights = [&](Weights& to, int step) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4* from = filter + step * 256 + 32 * i;
      const uint4 bits = kWarpsDown == 8 ? __ldcg(from) : __ldg(from);  // in L1 only if other warps read it too
      to[i][0] = bits.x, to[i][1] = bits.y, to[i][2] = bits.z, to[i][3] = bits.w;
    }
  };
  float sums[2][4 * Tile::kTiles] = {};
  Vec<Pair, 4> corners[Tile::kPasses][kCorners];
  Vec<T, 4> blend[Tile::kPasses];

  const auto each_pass = [&](auto body) {
#pragma unroll
    for (int pass = 0; pass < Tile::kPasses; ++pass) {
      if (kPixels % 32 == 0 || 32 * pass + gatherer < kPixels) body(pass, 32 * pass + gatherer);
    }
  };
  const auto gather = [&](const T* segment, int step) {
    // Past the segment's end the filter is zero, so the last chunk can stand in.
    const auto [run, inside] = d.block_chunks.divide(min(8 * step + chunk, d.chunks - 1));
    const auto [block, tap] = g.taps.divide(run);
    const auto* from = reinterpret_cast<const Vec<Pair, 4>*>(segment) + (block * d.block_chunks.value + inside);
    const int row = tap * kPixels;
    each_pass([&](int pass, int pixel) {
      const auto place = places[row + pixel];
      if constexpr (kDeformable) blend[pass] = blends[row + pixel];
#pragma unroll
      for (int c = 0; c < kCorners; ++c)
        reinterpret_cast<uint4&>(corners[pass][c]) = reinterpret_cast<const uint4*>(from)[place[c]];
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

  // Starts the product of one step; `finish` waits for it.
  const auto multiply = [&](const Weights& weights, int buffer) {
    const uint8_t* rows = memory + (buffer * kPixels + first_pixel) * 128;
#if PIPELINE_HOPPER && defined(__CUDA_ARCH_FEAT_SM90_ALL)
    if constexpr (kWarpsDown >= 4) {
      const uint64_t b = tile_descriptor(rows);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 8; ++i) Wgmma<T, 8 * Tile::kTiles>::run(sums[i % 2], weights[i], b + i / 2 * 2, true);
      cute::warpgroup_commit_batch();
      return;
    }
#endif
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t b[Tile::kTiles][4];
#pragma unroll
      for (int j = 0; j < Tile::kTiles; ++j)
        load_matrices(b[j], rows + (8 * j + lane % 8) * 128 + ((4 * half + lane / 8) ^ lane % 8) * 16);
#pragma unroll
      for (int i = 0; i < 4 * Tile::kTiles; ++i) {
        const int j = i % Tile::kTiles, which = i / Tile::kTiles;
        mma<T>(reinterpret_cast<float (&)[4]>(sums[which % 2][4 * j]), weights[4 * half + which], b[j][which / 2 * 2],
               b[j][which / 2 * 2 + 1]);
      }
    }
  };
  const auto finish = [&] {
#if PIPELINE_HOPPER && defined(__CUDA_ARCH_FEAT_SM90_ALL)
    if constexpr (kWarpsDown >= 4) cute::warpgroup_wait<0>(), pin(sums), cute::tma_store_fence();
#endif
    __syncthreads();
  };

  for (int done = begin, tabulated = -1; done < end;) {
    const int segment = done / d.steps, first = done % d.steps, last = min(d.steps, first + end - done);
    const int channel = (group * d.segments + segment) * d.segment_channels;
    fetch_weights(even, done);
    const T* source = x + channel;
    if constexpr (Tile::kSlab) {
      auto* slab = reinterpret_cast<Vec<T, 8>*>(memory + Tile::slab_offset(g.taps.value, splits.count));
      const int skipped = g.taps.quotient(d.block_chunks.quotient(8 * first)) * d.block_chunks.value;
      const int images = g.plane.quotient(min(origin + kPixels, g.pixels) - 1) - first_image + 1;
      wait_for_inputs();
      fill_slab(slab, pixel_chunks, g, x, images, channel + 8 * skipped);
      source = reinterpret_cast<const T*>(slab - skipped);
    }
    if (const int owner = channel / (g.channels / g.deformable_groups); owner != tabulated) {
      tabulated = owner;
#pragma unroll 3
      for (int i = threadIdx.x; i < kPixels * g.taps.value; i += 256) {
        const int64_t pixel = min(origin + i % kPixels, g.pixels - 1);
        const Sample s = g.sample(pixel, owner, i / kPixels);
        const int image = g.plane.quotient(pixel) - first_image;
        Vec<uint32_t, kCorners> place;
#pragma unroll
        for (int c = 0; c < kCorners; ++c) {
          place[c] = (image * (area + 1) + (s.inside >> c & 1 ? (s.y + c / 2) * g.width + s.x + c % 2 : area)) *
                     pixel_chunks.value;
        }
        places[i] = place;
        if constexpr (kDeformable)
          blends[i] = convert<T>(Vec<float, 4>{s.weights[0], s.weights[1], s.weights[2], s.weights[3]});
      }
    }
    __syncthreads();
    // The offsets were ready before the kernel that makes x let this one start.
    if constexpr (!Tile::kSlab) wait_for_inputs();
    gather(source, first);
    deposit(done % 2);
    if (first + 1 < last) gather(source, first + 1);
    finish();
    const auto advance = [&](int step, const Weights& now, Weights& next) {
      multiply(now, done % 2);
      if (step + 1 < last) fetch_weights(next, done + 1), deposit((done + 1) % 2);
      if (step + 2 < last) gather(source, step + 2);
      finish(), ++done;
    };
    for (int step = first; step < last; step += 2) {
      advance(step, even, odd);
      if (step + 1 < last) advance(step + 1, odd, even);
    }
  }

  // Through shared memory, so that a warp writes neighbouring pixels of one channel.
  auto* staged = reinterpret_cast<float (*)[Tile::kOutPitch]>(
      memory + (splits.count > 1 ? Tile::sampling_bytes(g.taps.value) : 0));
  const int share = Tile::kOutputs >> d.splits.shift;
  splits.wait_until_all_have_started();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first_output + 8 * i + lane / 4, owner = (output << d.splits.shift) / Tile::kOutputs;
    float* row = &staged[(int(split) - owner) * share + output][first_pixel + lane % 4 * 2];
#pragma unroll
    for (int j = 0; j < Tile::kTiles; ++j) splits.send(owner, row + 8 * j, &sums[i / 2][4 * j + i % 2 * 2]);
  }
  const int outputs = g.out_channels / g.groups, count = min(outputs - int(slice) * Tile::kOutputs, Tile::kOutputs);
  const int first_channel = group * outputs + slice * Tile::kOutputs;
  constexpr int kAcross = kPixels / 4, kDown = 256 / kAcross;
  const int pixel = threadIdx.x % kAcross * 4;
  const bool together = g.plane.value % 4 == 0 && uintptr_t(g.out) % 8 == 0;
  T* to[4] = {};
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    if (origin + pixel + e < g.pixels && (e == 0 || !together)) to[e] = g.result(origin + pixel + e);
  }
  splits.sync();
  if (threadIdx.x < kAcross * kDown) {
#pragma unroll 2
    for (int row = threadIdx.x / kAcross, output = split * share + row; row < share && output < count;
         row += kDown, output += kDown) {
      const float bias = g.bias ? float(g.bias[first_channel + output]) : 0.f;
      auto values = load<4>(&staged[row][pixel]);
#pragma unroll 7
      for (int other = 1; other < splits.count; ++other) {
        const auto more = load<4>(&staged[other * share + row][pixel]);
        for (int e = 0; e < 4; ++e) values[e] += more[e];
      }
      for (float& value : values.at) value += bias;
      const auto rounded = convert<T>(values);
      const int64_t offset = (first_channel + output) * g.plane.value;
      if (together && to[0]) store_global(to[0] + offset, rounded);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (!together && to[e]) to[e][offset] = rounded[e];
      }
    }
  }
}

// A tactic is a tile and, from sm_90 on, a number of splits: 1, 2, 4 or 8.
template <class... Tile>
struct ConvTiles {
  static constexpr int kCount = sizeof...(Tile);
  static int tactics() { return compute_major() == 9 && PIPELINE_HOPPER ? 4 * kCount : kCount; }

  template <class One>
  static int64_t blocks(const Geometry& g, const Depth& d) {
    return ceil_div(g.pixels, One::kPixels) * g.groups * d.slices.value * d.splits.value;
  }
  // An estimate in clock cycles.
  template <class One>
  static double cost(const Geometry& g, const Depth& d, const T* x) {
    const int steps = d.segments * d.steps, splits = d.splits.value;
    if (One::shared_bytes(g, d) > device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) || splits > steps ||
        (One::kSlab && !(aligned(4, g.height * g.width) && aligned(8, x))))
      return kNever;
    const int waves = ceil_div(blocks<One>(g, d), splits > 2 ? sm_count() * 7 / 8 : sm_count());
    const double step = 300 + 50 * kWarpsDown + One::kPixels * (3 + 2 * Geometry::kCorners);
    const double slabs = ceil_div(d.segments, splits) * One::slab_bytes(g, d) / 16;
    return !One::kSlab * 4000 + waves * (ceil_div(steps, splits) * step + slabs + 3000 +
                                         One::kPixels * (30 + 4 * kWarpsDown) + (splits > 1) * 1500);
  }
  template <class One>
  static void start(const Geometry& g, const Depth& d, const T* x, T* nhwc, const uint4* filter, cudaStream_t stream) {
    if constexpr (!One::kSlab) {
      const int64_t area = g.height * g.width;
      transpose(reinterpret_cast<const uint16_t*>(x), reinterpret_cast<uint16_t*>(nhwc),
                Transposition::stack(g.pixels / g.plane.value, g.channels, area, area + 1, d.padded_channels), stream);
    }
    enqueue(tensor_core_kernel<One>, {blocks<One>(g, d), 256, One::shared_bytes(g, d), int(d.splits.value)}, stream, g,
            d, One::kSlab ? x : nhwc, filter, Div32(One::kSlab ? d.slab_chunks(g.taps.value) : d.padded_channels / 8));
  }
  // `index` is that of a tactic, or negative for the cheapest.
  static void run(const Geometry& g, Depth d, const T* x, T* nhwc, const uint4* filter, int index,
                  cudaStream_t stream) {
    std::vector<double> costs;
    for (int splits = 1; costs.size() < tactics(); splits *= 2) {
      d.splits = splits;
      costs.insert(costs.end(), {cost<Tile>(g, d, x)...});
    }
    if (index < 0 || index >= costs.size() || costs[index] == kNever)
      index = std::min_element(costs.begin(), costs.end()) - costs.begin();
    void (*const starts[])(const Geometry&, const Depth&, const T*, T*, const uint4*, cudaStream_t) = {start<Tile>...};
    d.splits = 1 << index / kCount;
    starts[index % kCount](g, d, x, nhwc, filter, stream);
  }
  static constexpr double kNever = 1e30;
};

// Two tiles with a slab, and the rest without.
template <int kSmall, int kLarge, int... kTiles>
using TilesOf = ConvTiles<ConvTile<kTiles>..., ConvTile<kSmall, true>, ConvTile<kLarge, true>>;

using Tiles = std::conditional_t<kWarpsDown == 8, TilesOf<2, 5, 2, 4, 5, 6, 8, 10, 12>,
                                 std::conditional_t<kWarpsDown == 4, TilesOf<1, 2, 1, 2, 4, 6, 8>,
                                                    std::conditional_t<kWarpsDown == 2, TilesOf<1, 2, 1, 2, 4>,
                                                                       ConvTiles<ConvTile<1>, ConvTile<2>>>>>;
