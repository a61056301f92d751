// out = activation(a * b^T * scales + bias) + residual, on Hopper. a is [M, K], b is [N, K] and out is [M, N].
//
// A persistent kernel: one thread feeds a ring of 128-byte-deep tiles by TMA, and warpgroups consume it with
// wgmma. Either two take tiles in turn, so that one's epilogue hides behind the other's product, or two or three share
// each tile, which finishes sooner when a block has only one. Results leave through shared memory and TMA. Deep
// products are bound by the tensor cores, shallow ones by memory, and small ones by latency.
#pragma once

#include <cmath>

#include "common/hopper.cuh"
#include "common/product.cuh"

namespace pipeline::hopper {

template <int kSlabs_, int kN_, bool kShared_, int kGroups_ = 2>
struct Tile {
  static constexpr int kSlabs = kSlabs_;  // of 64 rows, for each warpgroup
  static constexpr int kN = kN_, kGroups = kGroups_;
  static constexpr bool kShared = kShared_;
  static constexpr int kRows = 64 * kSlabs, kM = kShared ? kGroups * kRows : kRows;
};

template <class Tile, class Out>
struct Storage {
  static constexpr int kStageBytes = (Tile::kM + Tile::kN) * 128;
  static constexpr int kOutBytes = Tile::kRows * Tile::kN * sizeof(Out);
  static constexpr int kOutWidth = swizzle_width(Tile::kN * sizeof(Out));
  static constexpr int kStages =
      std::min<int>(12, (kHopperShared - Tile::kGroups * (kOutBytes + 8 * Tile::kN) - 256) / kStageBytes);

  struct {
    uint8_t a[Tile::kM * 128], b[Tile::kN * 128];
  } stages[kStages];
  uint8_t out[Tile::kGroups][kOutBytes];
  float bias[Tile::kGroups][Tile::kN], scale[Tile::kGroups][Tile::kN];
  Barrier full[kStages], empty[kStages], residual[Tile::kGroups];
};

struct Schedule {
  int tiles, steps;
  Div32 per_matrix, per_panel, panel_width, last_width;
  int whole_panels;

  struct Place {
    int matrix, row, column;
  };
  // Tiles run along N inside panels of columns, so that one wave's share of b stays in L2.
  __device__ Place place(int tile) const {
    const auto [matrix, index] = per_matrix.divide(tile);
    const auto [panel, rest] = per_panel.divide(index);
    const auto [row, column] = (int(panel) < whole_panels ? panel_width : last_width).divide(rest);
    return {int(matrix), int(row), int(panel * panel_width.value + column)};
  }
};

template <class Tile, class In, class Store>
__device__ void produce(Store& shared, const CUtensorMap& a, const CUtensorMap& b, const Schedule& schedule,
                        bool constant_b, bool stacked_a, bool stacked_b) {
  constexpr int kDepth = 128 / sizeof(In);
  // Weights need not wait for the kernel before.
  const int early = constant_b ? min(schedule.steps, Store::kStages) : 0;
  for (int step = 0; step < early; ++step) {
    shared.full[step].arrive_and_expect_tx(Store::kStageBytes);
    load_box(b, shared.full[step], shared.stages[step].b, step * kDepth, schedule.place(blockIdx.x).column * Tile::kN);
  }
  wait_for_inputs();
  Ring<Store::kStages> ring;
  for (int tile = blockIdx.x; tile < schedule.tiles; tile += gridDim.x) {
    const auto [matrix, row, column] = schedule.place(tile);
    for (int step = 0; step < schedule.steps; ++step, ring.next()) {
      Barrier& full = shared.full[ring.stage];
      if (tile != blockIdx.x || step >= early) {
        shared.empty[ring.stage].wait(ring.phase ^ 1);
        full.arrive_and_expect_tx(Store::kStageBytes);
        load_box(b, full, shared.stages[ring.stage].b, step * kDepth, column * Tile::kN, stacked_b ? matrix : 0);
      }
      load_box(a, full, shared.stages[ring.stage].a, step * kDepth, row * Tile::kM, stacked_a ? matrix : 0);
    }
  }
}

template <class Tile, class P, class Store>
__device__ void consume(Store& shared, const CUtensorMap& out_map, const CUtensorMap& residual_map, const P& p,
                        const Schedule& schedule, int group) {
  using Mma = Wgmma<typename P::In, Tile::kN>;
  using Out = typename P::Out;
  constexpr int kTurn = 1, kOwn = 3, kTurns = Tile::kShared ? 1 : 2, kWidth = Store::kOutWidth;
  constexpr int kBoxes = Tile::kN * sizeof(Out) / kWidth, kBoxColumns = kWidth / sizeof(Out);
  constexpr int kColumnsEach = ceil_div(Tile::kN, 128);
  const int thread = threadIdx.x % 128, lane = thread % 32;
  const int first_row = thread / 32 * 16 + lane / 4, first_column = lane % 4 * 2;
  const int row_offset = Tile::kShared ? group * Tile::kRows : 0;
  uint8_t* staged = shared.out[group];
  Ring<Store::kStages> ring;
  int residual_phase = 0;
  if (!Tile::kShared) ring.skip(group * schedule.steps);
  wait_for_inputs();

  for (int tile = blockIdx.x + (Tile::kShared ? 0 : group * gridDim.x); tile < schedule.tiles;
       tile += kTurns * gridDim.x) {
    const auto place = schedule.place(tile);
    const int row = place.row * Tile::kM + row_offset, column = place.column * Tile::kN;
    if (P::kResidual && thread == 0) {
      cute::tma_store_wait<0>();
      shared.residual[group].arrive_and_expect_tx(Store::kOutBytes);
      for (int box = 0; box < kBoxes; ++box) {
        load_box(residual_map, shared.residual[group], staged + box * Tile::kRows * kWidth, column + box * kBoxColumns,
                 row, place.matrix);
      }
    }
    // Nothing uses these before the product is done, so that it does not wait for them.
    typename P::Real bias[kColumnsEach] = {};
    float scale[kColumnsEach], row_scale[Tile::kSlabs][2];
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) {
      const int n = min(column + thread + 128 * i, int(p.n) - 1);
      if (p.bias) bias[i] = p.bias[n];
      if constexpr (P::kScaled) scale[i] = p.column_scale(place.matrix, n);
    }
    if constexpr (P::kScaled) {
#pragma unroll
      for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
        row_scale[i / 2][i % 2] =
            p.row_scale(place.matrix, min(row + i / 2 * 64 + i % 2 * 8 + first_row, int(p.m) - 1));
      }
    }

    typename Mma::Sum sums[Tile::kSlabs][Tile::kN / 2];
    float totals[Tile::kN / 2] = {};
    // With scales by block, each step's sums are scaled and added up here, while the other warpgroup multiplies.
    const auto block_scales = [&](int step) {
      const float* scales = p.a_scales + min(step, schedule.steps - 1) * p.m;
      return Vec<float, 2>{scales[min(row + first_row, int(p.m) - 1)], scales[min(row + first_row + 8, int(p.m) - 1)]};
    };
    Vec<float, 2> current, coming;
    if constexpr (P::kBlocked) current = block_scales(0), coming = block_scales(1);
    if (!Tile::kShared && tile != blockIdx.x) sync_threads(kTurn + group, 256);
    int previous = 0;
    for (int step = 0; step < schedule.steps; ++step, previous = ring.stage, ring.next()) {
      const uint64_t a = tile_descriptor(shared.stages[ring.stage].a + row_offset * 128);
      const uint64_t b = tile_descriptor(shared.stages[ring.stage].b);
      shared.full[ring.stage].wait(ring.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab) {
          Mma::run(sums[slab], a + slab * 512 + 2 * k, b + 2 * k, P::kBlocked ? k : step | k);
        }
      }
      cute::warpgroup_commit_batch();
      if constexpr (P::kBlocked) {
        const auto scales = current;
        current = coming, coming = block_scales(step + 2);
        cute::warpgroup_wait<0>();
        pin(sums);
        if (lane == 0) shared.empty[ring.stage].arrive();
#pragma unroll
        for (int i = 0; i < Tile::kN / 2; ++i) totals[i] += scales[i / 2 % 2] * as_float(sums[0][i]);
      } else {
        cute::warpgroup_wait<1>();
        if (step > 0 && lane == 0) shared.empty[previous].arrive();
      }
    }
    if (!Tile::kShared) {
      if (tile + gridDim.x < schedule.tiles) signal_threads(kTurn + 1 - group, 256);
      ring.skip(schedule.steps);
    }
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) {
      if (thread + 128 * i >= Tile::kN) break;
      shared.bias[group][thread + 128 * i] = float(bias[i]);
      if constexpr (P::kScaled) shared.scale[group][thread + 128 * i] = p.alpha * scale[i];
    }
    if (!P::kResidual && thread == 0) cute::tma_store_wait<0>();
    sync_threads(kOwn + group, 128);
    if constexpr (!P::kBlocked) {
      cute::warpgroup_wait<0>();
      pin(sums);
      if (lane == 0) shared.empty[previous].arrive();
    }
    if (P::kResidual) shared.residual[group].wait(residual_phase), residual_phase ^= 1;

    // Row i is the thread's upper or lower one in slab i / 2.
    const auto staged_pair = [&](int i, int j) {
      return reinterpret_cast<Out*>(staged + (i / 2 * 64 + i % 2 * 8) * kWidth +
                                    swizzled<kWidth, Tile::kRows>(first_row, (8 * j + first_column) * sizeof(Out)));
    };
    __half2 activated[2 * Tile::kSlabs][Tile::kN / 8];
#pragma unroll
    for (int j = 0; j < Tile::kN / 8; ++j) {
      const auto biases = load<2>(&shared.bias[group][8 * j + first_column]);
      Vec<float, 2> scales;
      if constexpr (P::kScaled) scales = load<2>(&shared.scale[group][8 * j + first_column]);
#pragma unroll
      for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
        Vec<float, 2> pair, residuals{};
        if constexpr (P::kResidual) residuals = load_floats<2>(staged_pair(i, j));
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const int at = 4 * j + i % 2 * 2 + e;
          const float sum = P::kBlocked ? totals[at] : as_float(sums[i / 2][at]);
          const float scale = P::kScaled ? row_scale[i / 2][i % 2] * scales[e] : 1.f;
          pair[e] = P::kQuantizes ? fmaf(sum, scale, biases[e]) : P::finish(sum, scale, biases[e], residuals[e]);
        }
        if constexpr (P::kQuantizes) {
          static_assert(P::kGelu);
          activated[i][j] = coarse_gelu(pair[0], pair[1]);
        } else {
          store(staged_pair(i, j), convert<Out>(pair));
        }
      }
    }
    if constexpr (P::kQuantizes) {
#pragma unroll
      for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
        HalfScale<Out> block;
#pragma unroll
        for (const __half2 pair : activated[i]) block.add(pair);
        const float scale = block.finish();
        const int own = row + i / 2 * 64 + i % 2 * 8 + first_row;
        if (lane % 4 == 0 && own < p.m) p.out_scales[place.column * p.m + own] = scale;
#pragma unroll
        for (int j = 0; j < Tile::kN / 8; j += 2) {
          const uint32_t four = block.quantize(activated[i][j], activated[i][j + 1]);
          *reinterpret_cast<uint16_t*>(staged_pair(i, j)) = four,
                                                      *reinterpret_cast<uint16_t*>(staged_pair(i, j + 1)) = four >> 16;
        }
      }
    }
    cute::tma_store_fence();
    sync_threads(kOwn + group, 128);
    if (thread == 0) {
      for (int box = 0; box < kBoxes; ++box) {
        store_box(out_map, staged + box * Tile::kRows * kWidth, column + box * kBoxColumns, row, place.matrix);
      }
      cute::tma_store_arrive();
    }
  }
  if (thread == 0) cute::tma_store_wait<0>();
}

template <class Tile, class P>
__global__ void __launch_bounds__(128 * (Tile::kGroups + 1), 1)
    gemm_kernel(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
                const __grid_constant__ CUtensorMap out, const __grid_constant__ CUtensorMap residual,
                const __grid_constant__ P p, const __grid_constant__ Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Store = Storage<Tile, typename P::Out>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Store& shared = *reinterpret_cast<Store*>(memory);
  if (threadIdx.x < Store::kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(Tile::kShared ? 4 * Tile::kGroups : 4);
    if (threadIdx.x < Tile::kGroups) shared.residual[threadIdx.x].init(1);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    for (const CUtensorMap* map : {&b, &a, &out, &residual}) cute::prefetch_tma_descriptor(map);
  }
  __syncthreads();
  const int group = warpgroup_index();
  if (group == 0) {
    cutlass::arch::warpgroup_reg_dealloc<Tile::kGroups == 2 ? 40 : 32>();
    if (threadIdx.x == 0) produce<Tile, typename P::In>(shared, a, b, schedule, p.constant_b, p.stacked_a, p.stacked_b);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Tile::kGroups == 2 ? 232 : 160>();
    consume<Tile>(shared, out, residual, p, schedule, group - 1);
  }
#endif
}

template <class Tile, class P>
void run(const P& p, cudaStream_t stream) {
  using Store = Storage<Tile, typename P::Out>;
  static_assert(Store::kStages >= Tile::kGroups && sizeof(Store) <= kHopperShared);
  const int64_t rows = ceil_div(p.m, Tile::kM), columns = ceil_div(p.n, Tile::kN);
  const int64_t tiles = p.matrices * rows * columns, panel = columns <= 24 ? columns : 12;
  require(tiles < INT32_MAX / 2, "the product has too many tiles");
  const Schedule schedule{int(tiles), int(ceil_div(p.k * sizeof(*p.a), 128)), rows * columns,      rows * panel,
                          panel,      std::max<int64_t>(columns % panel, 1),  int(columns / panel)};
  const auto result = [&](auto* data) {
    return tensor_map(data, p.matrices, p.m, p.n, p.n, Tile::kRows, Store::kOutWidth);
  };
  enqueue(gemm_kernel<Tile, P>, {std::min<int64_t>(tiles, sm_count()), 128 * (Tile::kGroups + 1), sizeof(Store)},
          stream, tensor_map(p.a, p.stacked_a ? p.matrices : 1, p.m, p.k, p.k, Tile::kM, 128),
          tensor_map(p.b, p.stacked_b ? p.matrices : 1, p.b_rows(), p.k, p.k, Tile::kN, 128), result(p.out),
          result(P::kResidual ? p.residual : p.out), p, schedule);
}

// An estimate, in clock cycles, that ranks the tiles for a product.
template <class Tile, class P>
double cost(const P& p) {
  const double tiles = double(p.matrices) * ceil_div(p.m, Tile::kM) * ceil_div(p.n, Tile::kN);
  const double rounds = std::ceil(tiles / sm_count()), steps = ceil_div(p.k * sizeof(*p.a), 128);
  const double loads = 2.6 * (std::min<int64_t>(Tile::kM, p.m) + Tile::kN);
  const double product = steps * std::max({Tile::kM * Tile::kN / 32., loads, P::kBlocked ? 150. + 5 * Tile::kN : 200.});
  const double epilogue = 500 + Tile::kRows * Tile::kN * (P::kGelu ? 0.16 : 0.07);
  if (Tile::kShared) return rounds * (product + 0.7 * Tile::kGroups * epilogue);
  return product + epilogue + (rounds - 1) * std::max(product, (product + epilogue) / 2);
}

template <class... Tiles>
struct Choice {
  static constexpr int kCount = sizeof...(Tiles);

  // `index` is that of a tile, or negative for the cheapest.
  template <class P>
  static void launch(const P& p, int index, cudaStream_t stream) {
    const double costs[] = {cost<Tiles>(p)...};
    void (*const runs[])(const P&, cudaStream_t) = {run<Tiles, P>...};
    runs[index < 0 ? std::min_element(costs, costs + kCount) - costs : index % kCount](p, stream);
  }
};

using AnyTile = Choice<Tile<2, 128, false>, Tile<2, 96, false>, Tile<1, 96, false>, Tile<1, 64, false>,
                       Tile<1, 32, false>, Tile<1, 256, true>, Tile<1, 192, true>, Tile<1, 128, true>,
                       Tile<1, 96, true>, Tile<1, 128, true, 3>, Tile<1, 96, true, 3>>;
using BlockedTile = Choice<Tile<1, 192, true>, Tile<1, 128, true>, Tile<1, 96, true>, Tile<1, 128, true, 3>,
                           Tile<1, 96, true, 3>, Tile<1, 64, false>, Tile<1, 32, false>>;
using QuantizingTile =
    Choice<Tile<2, kBlock, false>, Tile<1, kBlock, false>, Tile<1, kBlock, true>, Tile<1, kBlock, true, 3>>;
template <class P>
using Tiles = std::conditional_t<P::kBlocked, BlockedTile, std::conditional_t<P::kQuantizes, QuantizingTile, AnyTile>>;

// TMA needs rows of whole 16 bytes, and coordinates that fit an int. The caller checks that pointers are aligned too.
template <class P>
bool fits(const P& p) {
  return on_hopper() && aligned(16, p.k * sizeof(*p.a), p.n * sizeof(*p.out)) &&
         std::max({p.m, p.n, p.k}) < INT32_MAX - 256;
}

}  // namespace pipeline::hopper
