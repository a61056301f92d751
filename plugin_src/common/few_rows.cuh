// An 8-bit product with few rows, on Hopper, in one launch with the quantising of those rows.
//
// A block takes 16 rows and 64 output channels. The weights come by TMA while the kernel before still runs. Then each
// warp quantises a row into shared memory. The weights are the product's M, and the rows its N. Bound by latency.
#pragma once

#include "common/hopper.cuh"
#include "common/product.cuh"

namespace pipeline::few_rows {

constexpr int kRows = 16, kOutputs = 64, kEach = 4;  // kEach: the most vectors of 8 that a lane holds

struct Storage {
  float scales[kRows];
  Barrier weights;
};

template <class P, class T = typename P::Out>
__global__ void __launch_bounds__(32 * kRows, 2)
    kernel(const __grid_constant__ CUtensorMap weights, const T* x, const __grid_constant__ P p, Div32 tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using E = typename P::In;
  extern __shared__ __align__(1024) uint8_t memory[];
  const int depth = p.k, boxes = ceil_div(depth, 128), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  uint8_t* operand = memory + boxes * 128 * kOutputs;
  Storage& shared = *reinterpret_cast<Storage*>(operand + boxes * 128 * kRows);
  const auto [strip, tile] = tiles.divide(blockIdx.x);
  if (threadIdx.x == 128) {
    shared.weights.init(1);
    cutlass::arch::fence_barrier_init();
    shared.weights.arrive_and_expect_tx(boxes * 128 * kOutputs);
    for (int box = 0; box < boxes; ++box)
      load_box(weights, shared.weights, memory + box * 128 * kOutputs, box * 128, tile * kOutputs);
  }
  // The first warpgroup multiplies. Sum i of a thread is for this output and row.
  const auto output = [&](int i) { return int(tile) * kOutputs + warp * 16 + i / 2 % 2 * 8 + lane / 4; };
  const auto row = [&](int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; };
  const auto at = [&](int i) {
    const int own = strip * kRows + row(i);
    return own < int(p.m) && output(i) < int(p.n) ? own * int(p.n) + output(i) : -1;
  };
  const bool multiplies = warpgroup_index() == 0;
  float bias[2] = {}, column_scale[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int n = min(output(2 * half), int(p.n) - 1);
    if (multiplies) bias[half] = p.bias ? float(p.bias[n]) : 0.f, column_scale[half] = p.b_scales[n];
  }
  wait_for_inputs();

  const auto each = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (256 * i + 8 * lane >= depth) break;
      body(i, 256 * i + 8 * lane);
    }
  };
  x += min(int(strip) * kRows + warp, int(p.m) - 1) * depth;
  Vec<T, 8> held[kEach];
  each([&](int i, int column) { held[i] = load<8>(x + column); });
  T residuals[8] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (P::kResidual && multiplies && at(i) >= 0) residuals[i] = p.residual[at(i)];
  }
  RowScale<E> scale;
  each([&](int i, int) {
    for (float value : convert<float>(held[i]).at) scale.add(value);
  });
  scale.template finish<32>();
  if (lane == 0) shared.scales[warp] = scale.value;
  each([&](int i, int column) {
    store(reinterpret_cast<E*>(operand + swizzled<128, kRows>(warp, column)), scale.quantize(convert<float>(held[i])));
  });
  cute::tma_store_fence();
  __syncthreads();
  if (!multiplies) return;

  typename Wgmma<E, kRows>::Sum sums[8];
  const uint64_t a = tile_descriptor(memory), b = tile_descriptor(operand);
  shared.weights.wait(0);
  cute::warpgroup_arrive();
#pragma unroll 4
  for (int step = 0; step < depth / 32; ++step) {
    const int box = step / 4, inside = step % 4 * 2;
    Wgmma<E, kRows>::run(sums, a + box * 8 * kOutputs + inside, b + box * 8 * kRows + inside, step);
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  pin(sums);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float factor = shared.scales[row(i)] * column_scale[i / 2 % 2];
    if (at(i) >= 0) p.out[at(i)] = T(P::finish(as_float(sums[i]), factor, bias[i / 2 % 2], float(residuals[i])));
  }
#endif
}

// Runs it, if there are so few rows that this beats quantising them in a launch of their own.
template <class P>
bool run(const typename P::Out* x, const P& p, cudaStream_t stream) {
  const int64_t tiles = ceil_div(p.n, kOutputs), blocks = ceil_div(p.m, kRows) * tiles;
  if (!on_hopper() || p.k % 32 || p.k > 256 * kEach || blocks > 2 * sm_count() || !aligned(16, x, p.b)) return false;
  enqueue(kernel<P>, {blocks, 32 * kRows, round_up(p.k, 128) * (kOutputs + kRows) + sizeof(Storage)}, stream,
          tensor_map(p.b, 1, p.b_rows(), p.k, p.k, kOutputs, 128), x, p, Div32(tiles));
  return true;
}

}  // namespace pipeline::few_rows
