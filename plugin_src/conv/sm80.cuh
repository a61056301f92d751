// A convolution as an implicit GEMM on tensor cores: filter [O, K] times samples [K, pixels], with no im2col buffer.
// One kernel serves every architecture from sm_75 on. On Hopper it swaps mma.sync for wgmma, which runs behind the
// gathers, and a cluster can split K when there are too few pixels to fill the GPU.
//
// The input is NHWC, so 8 channels of a pixel are one 16-byte load. In a copy, each image ends in a pixel of zeros,
// which stands for everything outside it. If kReadsLast there is no copy, and such loads are skipped. K runs over
// segments, the channels that share a group and a deformable group; inside one, over blocks of channels, then taps,
// then chunks of 8 channels.
//
// A block tabulates its pixels' samples once for each deformable group. Then, 64 of K at a time, it gathers and blends
// the next samples into shared memory while it multiplies the last. The filter is packed in fragment order and goes
// from L2 straight to registers; a warp owns 32 output channels. The kernel is bound by the bandwidth of L1 and shared
// memory.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "arch/sm80/mma.cuh"
#include "arch/sm90/split_k.cuh"
#include "conv/geometry.cuh"
#include "conv/writing.cuh"

// How K is cut up, and how the grid is laid out.
struct KLayout {
  int padded_channels, segment_channels, segments;  // segments in one group
  int chunks, steps;                                // in one segment
  Div32 block_chunks, slices, groups, splits;
};

template <int kTiles_>
struct ConvTile {
  static constexpr int kTiles = kTiles_;  // of 8 pixels, for each warp
  static constexpr int kPixels = 8 * kTiles * (8 / kWarpsDown), kOutputs = 32 * kWarpsDown;
  static constexpr int kPasses = ceil_div(kPixels, 32);

  // The accumulators are staged in the order of the result, with a pitch that avoids bank conflicts.
  static constexpr int kOutRows = kWritesLast ? kPixels : kOutputs;
  static constexpr int kOutPitch = kWritesLast ? kOutputs + 4 : kPixels + (kPixels % 16 ? 0 : 8);
  static constexpr int kAccumulatorBytes = 4 * kOutRows * kOutPitch;

  // The accumulators take the place of the samples. Those of other splits may arrive while a block is still sampling.
  __host__ __device__ static int inbox_offset(int taps) {
    const int sampling = kPixels * (256 + (kDeformable ? 24 : 4) * taps);
    return sampling > kAccumulatorBytes ? sampling : kAccumulatorBytes;
  }
  static size_t shared_bytes(int taps, int splits) {
    return inbox_offset(taps) + inbox_bytes(splits, kAccumulatorBytes / splits);
  }
};

template <class Tile>
__global__ void __launch_bounds__(256)
    tensor_core_kernel(const __grid_constant__ Geometry g, const __grid_constant__ KLayout d, const T* x,
                       const uint4* filter) {
  using Pair = pipeline::Pair<T>;
  constexpr int kPixels = Tile::kPixels, kCorners = Geometry::kCorners;
  extern __shared__ __align__(1024) uint8_t memory[];
  // For each tap and pixel, where its corners are, in chunks from x, and their weights.
  auto* places = reinterpret_cast<Vec<uint32_t, kCorners>*>(memory + 256 * kPixels);
  auto* blends = reinterpret_cast<Vec<T, 4>*>(places + kPixels * g.taps.value);
  const auto [cluster, split] = d.splits.divide(blockIdx.x);
  const SplitK<8> splits{int(d.splits.value), int(split), Tile::kAccumulatorBytes >> d.splits.shift,
                         memory + Tile::inbox_offset(g.taps.value)};
  splits.open();
  const auto [rest, slice] = d.slices.divide(cluster);
  const auto [tile, group] = d.groups.divide(rest);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = threadIdx.x % 8, gatherer = threadIdx.x / 8;
  const int first_output = warp % kWarpsDown * 32, first_pixel = warp / kWarpsDown * 8 * Tile::kTiles;
  const int64_t origin = int64_t(tile) * kPixels, first_image = g.plane.quotient(origin);
  const int total_steps = d.segments * d.steps;
  const uint32_t area = g.height * g.width, pixel_chunks = d.padded_channels / 8;
  const uint32_t image_pitch = kReadsLast ? area : area + 1;
  constexpr uint32_t kOutside = UINT32_MAX;
  x += first_image * image_pitch * d.padded_channels;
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
  float acc[2][4 * Tile::kTiles] = {};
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
      for (int c = 0; c < kCorners; ++c) {
        const bool skipped = kReadsLast && place[c] == kOutside;
        reinterpret_cast<uint4&>(corners[pass][c]) = skipped ? uint4{} : reinterpret_cast<const uint4*>(from)[place[c]];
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

  // Starts the MMAs of one step; `finish` waits for it.
  const auto multiply = [&](const Weights& weights, int buffer) {
    const uint8_t* rows = memory + (buffer * kPixels + first_pixel) * 128;
#if PIPELINE_HOPPER && defined(__CUDA_ARCH_FEAT_SM90_ALL)
    if constexpr (kWarpsDown >= 4) {
      const uint64_t b = tile_descriptor(rows);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 8; ++i) Wgmma<T, 8 * Tile::kTiles>::run(acc[i % 2], weights[i], b + i / 2 * 2, true);
      cute::warpgroup_commit_batch();
      return;
    }
#endif
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t b[Tile::kTiles][4];
#pragma unroll
      for (int j = 0; j < Tile::kTiles; ++j)
        ldmatrix(b[j], rows + (8 * j + lane % 8) * 128 + ((4 * half + lane / 8) ^ lane % 8) * 16);
#pragma unroll
      for (int i = 0; i < 4 * Tile::kTiles; ++i) {
        const int j = i % Tile::kTiles, which = i / Tile::kTiles;
        mma<T>(reinterpret_cast<float (&)[4]>(acc[which % 2][4 * j]), weights[4 * half + which], b[j][which / 2 * 2],
               b[j][which / 2 * 2 + 1]);
      }
    }
  };
  const auto finish = [&] {
#if PIPELINE_HOPPER && defined(__CUDA_ARCH_FEAT_SM90_ALL)
    if constexpr (kWarpsDown >= 4) cute::warpgroup_wait<0>(), fence_registers(acc), cute::tma_store_fence();
#endif
    __syncthreads();
  };

  for (int done = begin, tabulated = -1; done < end;) {
    const int segment = done / d.steps, first = done % d.steps, last = min(d.steps, first + end - done);
    const int channel = (group * d.segments + segment) * d.segment_channels;
    fetch_weights(even, done);
    if (const int owner = channel / (g.channels / g.deformable_groups); owner != tabulated) {
      tabulated = owner;
      const int entries = kPixels * g.taps.value;
      const auto pixel_of = [&](int i) { return min(origin + i % kPixels, g.pixels - 1); };
      if (kDeformable) {  // all at once, so that the loop below waits for L2 only once
        for (int i = threadIdx.x + 256; i < entries; i += 256) g.prefetch_sample(pixel_of(i), owner, i / kPixels);
      }
#pragma unroll 1
      for (int i = threadIdx.x; i < entries; i += 256) {
        const int64_t pixel = pixel_of(i);
        const Sample s = g.sample(pixel, owner, i / kPixels);
        const int image = g.plane.quotient(pixel) - first_image;
        Vec<uint32_t, kCorners> place;
#pragma unroll
        for (int c = 0; c < kCorners; ++c) {
          const bool inside = s.inside >> c & 1;
          place[c] = (image * image_pitch + (inside ? (s.y + c / 2) * g.width + s.x + c % 2 : area)) * pixel_chunks;
          if (kReadsLast && !inside) place[c] = kOutside;
        }
        places[i] = place;
        if constexpr (kDeformable)
          blends[i] = convert<T>(Vec<float, 4>{s.weights[0], s.weights[1], s.weights[2], s.weights[3]});
      }
      __syncthreads();
    }
    wait_for_inputs();  // the offsets were ready before the kernel that makes x let this one start
    gather(x + channel, first);
    deposit(done % 2);
    if (first + 1 < last) gather(x + channel, first + 1);
    finish();
    const auto advance = [&](int step, const Weights& now, Weights& next) {
      multiply(now, done % 2);
      if (step + 1 < last) fetch_weights(next, done + 1), deposit((done + 1) % 2);
      if (step + 2 < last) gather(x + channel, step + 2);
      finish(), ++done;
    };
    for (int step = first; step < last; step += 2) {
      advance(step, even, odd);
      if (step + 1 < last) advance(step + 1, odd, even);
    }
  }

  const int outputs = g.out_channels / g.groups;
  const Patch patch{origin, int(group * outputs + slice * Tile::kOutputs),
                    min(outputs - int(slice) * Tile::kOutputs, Tile::kOutputs), Tile::kOutRows >> d.splits.shift};
  if constexpr (kWritesLast) {
    write_channels_last<Tile>(g, patch, acc, first_output, first_pixel, splits, memory);
  } else {
    write_channels_first<Tile>(g, patch, acc, first_output, first_pixel, splits, memory);
  }
  splits.close();
}

// A tactic is a tile and a split-K factor. Without `start`, it stands for the one with the lowest estimated cost.
struct ConvTactic {
  int outputs = 0, pixels = 0, splits = 1;
  double (*cost)(const Geometry&, const KLayout&) = nullptr;
  void (*start)(const Geometry&, const KLayout&, const T*, const uint4*, cudaStream_t) = nullptr;

  std::string name() const {
    return std::to_string(outputs) + "x" + std::to_string(pixels) + "_splitk" + std::to_string(splits);
  }
};

template <int... kTiles>
struct ConvTiles {
  static std::vector<ConvTactic> tactics() {
    const int most_splits = PIPELINE_HOPPER && compute_major() == 9 ? 8 : 1;
    std::vector<ConvTactic> all;
    for (int splits = 1; splits <= most_splits; splits *= 2) {
      all.insert(all.end(), {ConvTactic{ConvTile<kTiles>::kOutputs, ConvTile<kTiles>::kPixels, splits,
                                        cost<ConvTile<kTiles>>, start<ConvTile<kTiles>>}...});
    }
    return all;
  }

  template <class Tile>
  static int64_t blocks(const Geometry& g, const KLayout& d) {
    return ceil_div(g.pixels, Tile::kPixels) * g.groups * d.slices.value * d.splits.value;
  }
  // Estimates a tile's time in clock cycles.
  template <class Tile>
  static double cost(const Geometry& g, const KLayout& d) {
    const int steps = d.segments * d.steps, splits = d.splits.value;
    if (Tile::shared_bytes(g.taps.value, d.splits.value) > device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) ||
        splits > steps)
      return kNever;
    const int waves = ceil_div(blocks<Tile>(g, d), splits > 2 ? sm_count() * 7 / 8 : sm_count());
    const double step = 300 + 50 * kWarpsDown + Tile::kPixels * (3 + 2 * Geometry::kCorners);
    return waves *
           (ceil_div(steps, splits) * step + 3000 + Tile::kPixels * (30 + 4 * kWarpsDown) + (splits > 1) * 1500);
  }
  template <class Tile>
  static void start(const Geometry& g, const KLayout& d, const T* x, const uint4* filter, cudaStream_t stream) {
    enqueue(tensor_core_kernel<Tile>,
            {blocks<Tile>(g, d), 256, Tile::shared_bytes(g.taps.value, d.splits.value), int(d.splits.value)}, stream, g,
            d, x, filter);
  }
  // A tactic that cannot run this convolution gives way to the cheapest.
  static void run(const Geometry& g, KLayout d, const T* x, const uint4* filter, ConvTactic tactic,
                  cudaStream_t stream) {
    const auto cost_of = [&](const ConvTactic& one) { return d.splits = one.splits, one.cost(g, d); };
    if (!tactic.start || cost_of(tactic) == kNever) {
      double lowest = 2 * kNever;
      for (const ConvTactic& other : tactics()) {
        if (const double estimate = cost_of(other); estimate < lowest) lowest = estimate, tactic = other;
      }
    }
    d.splits = tactic.splits;
    tactic.start(g, d, x, filter, stream);
  }
  static constexpr double kNever = 1e30;
};

// Without kTensorCores there are no tiles, so that none is compiled.
using NarrowTiles = std::conditional_t<kWarpsDown == 2, ConvTiles<1, 2, 4>, ConvTiles<1, 2>>;
using WideTiles = std::conditional_t<kWarpsDown == 8, ConvTiles<2, 4, 5, 6, 8, 10, 12>, ConvTiles<1, 2, 4, 6, 8>>;
using Tiles =
    std::conditional_t<!kTensorCores, ConvTiles<>, std::conditional_t<kWarpsDown >= 4, WideTiles, NarrowTiles>>;
