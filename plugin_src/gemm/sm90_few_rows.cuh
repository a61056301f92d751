// A GEMM with a small M and constant weights, on Hopper, fused with the LayerNorm and the quantising of its rows.
//
// A block takes 16 rows, and each of up to four warpgroups 64 output channels. The weights come by TMA while the
// previous kernel still runs. Then each warp prepares a row in shared memory. The operands are swapped: the weights are
// wgmma's M, and the rows its N. The accumulators are transposed through shared memory, so that a thread runs the
// epilogue on 8 outputs of a row. The kernel is bound by latency.
#pragma once

#include "arch/sm90/instructions.cuh"
#include "gemm/problem.cuh"
#include "norm/layer_norm.cuh"

namespace pipeline::few_rows {

constexpr int kRows = 16, kOutputs = 64, kGroups = kRows / 4, kMaxDepth = 1024;

struct Storage {
  alignas(16) uint16_t norm[2][kMaxDepth];
  float scales[kRows];
  Barrier weights[kGroups];
};

// Rows come from one of two sources: a tensor to quantise, or a LayerNorm.
// `staged` runs before the inputs are ready; `prepare` has the contract of LayerNorm's `normalize`.
template <class T>
__device__ const T* staged(const T* x, Storage&) {
  return x;
}

template <class T, int kChannels, bool kMerge>
__device__ auto staged(LayerNorm<T, kChannels, kMerge> norm, Storage& shared) {
  T *weight = reinterpret_cast<T*>(shared.norm[0]), *bias = reinterpret_cast<T*>(shared.norm[1]);
  if (const int column = 8 * threadIdx.x; column < kChannels) {
    store(weight + column, load<8>(norm.weight + column));
    store(bias + column, norm.bias ? load<8>(norm.bias + column) : Vec<T, 8>{});
  }
  norm.weight = weight, norm.bias = bias;
  return norm;
}

template <class E, class T, class Put>
__device__ float prepare(const T* x, int row, int depth, Put put) {
  const auto each = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kMaxDepth / 256; ++i) {
      if (const int column = 256 * i + threadIdx.x % 32 * 8; column < depth) body(i, column);
    }
  };
  Vec<T, 8> held[kMaxDepth / 256];
  each([&](int i, int column) { held[i] = load<8>(x + row * depth + column); });
  RowScale<E> scale;
  each([&](int i, int) {
    for (float value : convert<float>(held[i]).at) scale.add(value);
  });
  scale.template finish<32>();
  each([&](int i, int column) { put(column, scale.quantize(convert<float>(held[i]))); });
  return scale.value;
}

template <class E, class T, int kChannels, bool kMerge, class Put>
__device__ float prepare(const LayerNorm<T, kChannels, kMerge>& norm, int row, int, Put put) {
  return norm.template normalize<8, 32, E>(row, put);
}

template <class P, class Source>
__global__ void __launch_bounds__(32 * kRows, 2)
    kernel(const __grid_constant__ CUtensorMap weights, const Source source, const __grid_constant__ P p, int groups,
           Div32 tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using E = typename P::In;
  using Out = typename P::Out;
  extern __shared__ __align__(1024) uint8_t memory[];
  const int bytes = p.k * sizeof(E), boxes = ceil_div(bytes, 128);
  const int group = warpgroup_index(), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  uint8_t *own = memory + group * boxes * 128 * kOutputs, *operand = memory + groups * boxes * 128 * kOutputs;
  Storage& shared = *reinterpret_cast<Storage*>(operand + boxes * 128 * kRows);
  const auto [strip, tile] = tiles.divide(blockIdx.x);
  const int first_row = strip * kRows, first_output = (tile * groups + group) * kOutputs;
  const bool multiplies = group < groups && first_output < int(p.n);
  if (multiplies && threadIdx.x % 128 == 127) {
    shared.weights[group].init(1);
    cutlass::arch::fence_barrier_init();
    shared.weights[group].arrive_and_expect_tx(boxes * 128 * kOutputs);
    for (int box = 0; box < boxes; ++box)
      tma_load(weights, shared.weights[group], own + box * 128 * kOutputs, box * 128 / sizeof(E), first_output);
  }
  // The warpgroups that share a block's scale finish their outputs together.
  constexpr int kTeam = P::kQuantizes ? kBlock / kOutputs : 1, kLanes = kTeam * kOutputs / 8, kPitch = 8 * kLanes + 4;
  const int member = group % kTeam, row = threadIdx.x / kLanes % kRows, column = threadIdx.x % kLanes * 8;
  const int output = first_output - member * kOutputs + column, at = (first_row + row) * int(p.n) + output;
  const bool writes = multiplies && first_row + row < int(p.m) && output < int(p.n);
  Vec<typename P::Real, 8> bias{}, residual{};
  Vec<float, 8> column_scales{};
  if (writes && p.bias) bias = load<8>(p.bias + output);
  if (writes && P::kScaled) column_scales = load<8>(p.b_scales + output);
  const auto rows = staged(source, shared);
  __syncthreads();
  wait_for_inputs();

  if constexpr (P::kResidual) {
    if (writes) residual = load<8>(p.residual + at);
  }
  const float scale = prepare<E>(rows, min(first_row + warp, int(p.m) - 1), p.k, [&](int column, Vec<E, 8> values) {
    store(reinterpret_cast<E*>(operand + swizzled<128, kRows>(warp, column * sizeof(E))), values);
  });
  if (P::kScaled && lane == 0) shared.scales[warp] = scale;
  cute::tma_store_fence();
  __syncthreads();
  if (!multiplies) return;

  typename Wgmma<E, kRows>::Accumulator acc[8];
  const uint64_t a = tile_descriptor(own), b = tile_descriptor(operand);
  shared.weights[group].wait(0);
  cute::warpgroup_arrive();
#pragma unroll 4
  for (int step = 0; step < bytes / 32; ++step) {
    const int box = step / 4, inside = step % 4 * 2;
    Wgmma<E, kRows>::run(acc, a + box * 8 * kOutputs + inside, b + box * 8 * kRows + inside, step);
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  fence_registers(acc);
  float* transposed = reinterpret_cast<float*>(own - member * boxes * 128 * kOutputs);  // in place of the weights
  sync_threads(1 + group / kTeam, 128 * kTeam);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    transposed[(i / 4 * 8 + lane % 4 * 2 + i % 2) * kPitch + warp % (4 * kTeam) * 16 + i / 2 % 2 * 8 + lane / 4] =
        as_float(acc[i]);
  }
  sync_threads(1 + group / kTeam, 128 * kTeam);

  auto results = load<8>(transposed + row * kPitch + column);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    results[i] = P::epilogue(results[i], P::kScaled ? shared.scales[row] * column_scales[i] : 1.f, float(bias[i]),
                             float(residual[i]));
  if constexpr (P::kQuantizes) {
    RowScale<Out> block;
    for (float result : results.at) block.add(result);
    block.template finish<kLanes>();
    if (writes) store_global(p.out + at, block.quantize(results));
    if (writes && column == 0) p.out_scales[output / kBlock * p.scale_pitch() + first_row + row] = block.value;
  } else if (writes) {
    store_global(p.out + at, convert<Out>(results));
  }
#endif
}

// Runs the kernel with the fewest warpgroups that let all blocks start at once. Returns false if none do.
template <class P, class Source>
bool launch(const Source& source, const P& p, cudaStream_t stream) {
  static_assert(kBlock == 2 * kOutputs);
  const int64_t bytes = p.k * sizeof(*p.b);
  if (!on_hopper() || bytes % 32 || p.k > kMaxDepth || p.n % 8 ||
      !aligned(16, p.b, p.out, p.bias, p.residual, p.b_scales))
    return false;
  for (int per_sm : {1, 2}) {
    for (int groups = 1 + P::kQuantizes; groups <= kGroups; groups += 1 + P::kQuantizes) {
      const int64_t tiles = ceil_div(p.n, groups * kOutputs), blocks = ceil_div(p.m, kRows) * tiles;
      const size_t shared = round_up(bytes, 128) * (groups * kOutputs + kRows) + sizeof(Storage);
      if (blocks > per_sm * sm_count() || per_sm * (shared + 1024) > kHopperShared + 1024) continue;
      const Grid grid{blocks, 32 * kRows, shared};
      enqueue(kernel<P, Source>, per_sm == 1 ? grid.spread(/*spare=*/false) : grid, stream,
              tensor_map(p.b, 1, p.b_rows(), p.k, p.k, kOutputs, 128), source, p, groups, Div32(tiles));
      return true;
    }
  }
  return false;
}

template <class P>
bool run(const typename P::Real* x, const P& p, cudaStream_t stream) {
  if constexpr (P::kScaled) return aligned(16, x) && launch(x, p, stream);
  return false;
}

template <class P, int kChannels, bool kMerge>
bool run(const LayerNorm<typename P::Real, kChannels, kMerge>& norm, const P& p, cudaStream_t stream) {
  if constexpr (kChannels <= kMaxDepth && kChannels % 32 == 0) {
    // Every block of a strip repeats the norm and the quantising, which soon costs more than a launch.
    if (P::kScaled && p.m * p.n * p.k > 300'000'000) return false;
    return aligned(16, norm.x, norm.weight, norm.bias) && launch(norm, p, stream);
  }
  return false;
}

}  // namespace pipeline::few_rows
