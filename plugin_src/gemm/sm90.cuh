// out = activation(a * b^T * scales + bias) + residual, on Hopper. a is [M, K], b is [N, K] and out is [M, N].
//
// The kernel is persistent and warp-specialised: producers fill a ring of stages by TMA, 128 bytes of K in each, and
// consumer warpgroups run wgmma on them. A team of warpgroups shares each output tile. Two teams take tiles in turn
// (ping-pong), so that one's epilogue hides behind the other's mainloop; a single team (cooperative) finishes sooner
// when a block has only one tile. Results leave through shared memory and TMA. A GEMM with a large K is bound by the
// tensor cores, one with a small K by memory or the epilogue, and a small one by latency.
//
// A GEMM with few tiles and a large K is bound by what one SM can load. A cluster then splits K, and its first block
// reduces the accumulators.
//
// Multicasting `a` to pairs of blocks gains only about 1% on common models, so every block loads its own.
#pragma once

#include <cmath>

#include "arch/sm90/instructions.cuh"
#include "arch/sm90/split_k.cuh"
#include "gemm/problem.cuh"

namespace pipeline::sm90 {

// A team of kSharers warpgroups cooperates on a tile, and kTeams teams take tiles in turn.
template <int kSlabs_, int kN_, int kSharers_, int kTeams_>
struct Tile {
  static constexpr int kSlabs = kSlabs_;  // of 64 rows, for each warpgroup
  static constexpr int kN = kN_, kSharers = kSharers_, kTeams = kTeams_, kGroups = kSharers * kTeams;
  static constexpr int kRows = 64 * kSlabs, kM = kSharers * kRows;
  static constexpr bool kSplits = kN == 32;  // a wider one has too many accumulators to send
  static constexpr int kAccumulatorBytes = kM * kN * sizeof(float);

  static std::string name() {
    return "sm90_" + std::to_string(kM) + "x" + std::to_string(kN) + (kTeams > 1 ? "_pingpong" : "_cooperative");
  }
};

// The inbox of a split-K reduction follows this struct.
template <class Tile, class P>
struct alignas(16) Storage {
  using Out = typename P::Out;
  static constexpr int kBlockScales = P::kBlockScaled ? Tile::kM : 4, kProducers = P::kBlockScaled ? 3 : 2;
  static constexpr int kStageBytes = (Tile::kM + Tile::kN) * 128 + 4 * kBlockScales;
  static constexpr int kOutBytes = Tile::kRows * Tile::kN * sizeof(Out);
  // The results overwrite the residual, unless its elements have another size.
  using Residual = typename P::Residual;
  static constexpr int kResidualBytes = Tile::kRows * Tile::kN * sizeof(Residual);
  static constexpr int kResidualOffset = P::kResidual && sizeof(Residual) != sizeof(Out) ? kOutBytes : 0;
  static constexpr int kStagedBytes = kResidualOffset ? kOutBytes + kResidualBytes : kOutBytes;
  static constexpr int kStages =
      std::min<int>(12, (kHopperShared - Tile::kGroups * (kStagedBytes + 8 * Tile::kN) - 256) / kStageBytes);

  struct {
    uint8_t a[Tile::kM * 128], b[Tile::kN * 128];
  } stages[kStages];
  uint8_t out[Tile::kGroups][kStagedBytes];
  float block_scales[kStages][kBlockScales], bias[Tile::kGroups][Tile::kN], scale[Tile::kGroups][Tile::kN];
  Barrier full[kStages], empty[kStages], residual[Tile::kGroups];
};

struct Schedule {
  int tiles, steps, splits;  // each of the splits takes that many steps
  Div32 per_matrix, per_panel, panel_width, last_width;
  int whole_panels;

  struct Place {
    int matrix, row, column;
  };
  // Returns the block's first tile, and its rank in the split of K.
  template <class Tile>
  __device__ int2 start() const {
    return Tile::kSplits ? int2{int(blockIdx.x) / splits, int(blockIdx.x) % splits} : int2{int(blockIdx.x), 0};
  }
  template <class Tile, class Store>
  __device__ SplitK<4> split_k(Store& shared) const {
    return {Tile::kSplits ? splits : 1, start<Tile>().y, Tile::kAccumulatorBytes,
            reinterpret_cast<uint8_t*>(&shared + 1)};
  }
  // Tiles run along N inside panels of columns, so that one wave's share of b stays in L2.
  __device__ Place place(int tile) const {
    const auto [matrix, index] = per_matrix.divide(tile);
    const auto [panel, rest] = per_panel.divide(index);
    const auto [row, column] = (int(panel) < whole_panels ? panel_width : last_width).divide(rest);
    return {int(matrix), int(row), int(panel * panel_width.value + column)};
  }
};

// Issuing a copy takes longer than a narrow tile's wgmma, so a, b and a's scales each have their own producer thread.
template <class Tile, class P, class Store>
__device__ void produce(Store& shared, const CUtensorMap& map, const P& p, const Schedule& schedule, int role) {
  constexpr int kDepth = 128 / sizeof(typename P::In);
  const auto [first_tile, split] = schedule.start<Tile>();
  if (role != 1 || !p.constant_b) wait_for_inputs();
  Ring<Store::kStages> ring;
  for (int tile = first_tile; tile < schedule.tiles; tile += gridDim.x) {
    const auto place = schedule.place(tile);
    const int row = role == 1 ? place.column * Tile::kN : place.row * Tile::kM;
    const int matrix = (role == 1 ? p.stacked_b : p.stacked_a) ? place.matrix : 0;
    const int bytes = role == 2 ? 4 * min(Tile::kM, int(p.scale_pitch()) - row) : 128 * (role ? Tile::kN : Tile::kM);
    const int first = split * schedule.steps, end = first + schedule.steps;
    for (int step = first; step < end; ++step, ring.next()) {
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.phase ^ 1);
      full.arrive_and_expect_tx(bytes);
      uint8_t* to = role ? shared.stages[ring.stage].b : shared.stages[ring.stage].a;
      if constexpr (P::kImplicit) {
        role ? p.load_b(map, full, to, row, step) : p.load_a(map, full, to, row, Tile::kM, step);
      } else if (P::kBlockScaled && role == 2) {
        cute::SM90_BULK_COPY_G2S::copy(p.a_scales + step * p.scale_pitch() + row, reinterpret_cast<uint64_t*>(&full),
                                       shared.block_scales[ring.stage], bytes);
      } else {
        tma_load(map, full, to, step * kDepth, row, matrix);
      }
    }
  }
}

template <class Tile, class P>
using Accumulators = typename Wgmma<typename P::In, Tile::kN>::Accumulator[Tile::kSlabs][Tile::kN / 2];

// Issues the wgmmas of the ring's current stage, for the rows from `row_offset`.
template <class Tile, class P, class Store>
__device__ void start_step(Accumulators<Tile, P>& acc, Store& shared, const Ring<Store::kStages>& ring, int row_offset,
                           int accumulate) {
  constexpr int kBox = P::kBoxBytes;
  const uint64_t a = tile_descriptor<kBox>(shared.stages[ring.stage].a + row_offset * kBox);
  const uint64_t b = tile_descriptor(shared.stages[ring.stage].b);
  shared.full[ring.stage].wait(ring.phase);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int byte = (32 * k / kBox * Tile::kM + 64 * slab) * kBox + 32 * k % kBox;
      Wgmma<typename P::In, Tile::kN>::run(acc[slab], a + byte / 16, b + 2 * k, accumulate | k);
    }
  }
  cute::warpgroup_commit_batch();
}

// Takes kCount steps, each with its own scales. Their accumulators are promoted here, while the other warpgroups
// multiply.
template <class Tile, class P, int kCount, class Store>
__device__ void add_blocks(float (&totals)[Tile::kN / 2], Store& shared, Ring<Store::kStages>& ring, int row_offset,
                           int first_row) {
  static_assert(kCount < Store::kStages);
  const bool reads = threadIdx.x % 4 == 0;  // each reader releases the stage itself
  Accumulators<Tile, P> acc[kCount];
  float scales[kCount][2] = {};
  int stages[kCount];
#pragma unroll
  for (int step = 0; step < kCount; ++step, ring.next()) {
    start_step<Tile, P>(acc[step], shared, ring, row_offset, false);
    const float* staged = shared.block_scales[stages[step] = ring.stage] + row_offset + first_row;
    if (reads) scales[step][0] = staged[0], scales[step][1] = staged[8];
  }
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) scales[i / 2][i % 2] = __shfl_sync(~0u, scales[i / 2][i % 2], 0, 4);
  cute::warpgroup_wait<0>();
  fence_registers(acc), fence_registers(scales);
#pragma unroll
  for (int step = 0; step < kCount; ++step) {
    if (reads) shared.empty[stages[step]].arrive();
#pragma unroll
    for (int i = 0; i < Tile::kN / 2; ++i) totals[i] += scales[step][i / 2 % 2] * as_float(acc[step][0][i]);
  }
}

// Returns where a thread's pair of columns `j` lies in a warpgroup's staged tile. Row i is the thread's upper or lower
// one in slab i / 2.
template <class Tile, class T>
__device__ T* staged_pair(uint8_t* staged, int first_row, int first_column, int i, int j) {
  constexpr int kWidth = swizzle_width(Tile::kN * sizeof(T));
  const int byte = 8 * j * sizeof(T);  // what the swizzle leaves alone stays a constant, which saves registers
  return reinterpret_cast<T*>(staged + (i / 2 * 64 + i % 2 * 8) * kWidth + byte % 16 +
                              swizzled<kWidth, Tile::kRows>(first_row, byte / 16 * 16 + first_column * sizeof(T)));
}

// Calls `move(box, column)` for each TMA box of such a tile.
template <class Tile, class T, class Move>
__device__ void for_each_box(uint8_t* staged, Move move) {
  constexpr int kWidth = swizzle_width(Tile::kN * sizeof(T));
  for (int byte = 0; byte < Tile::kN * sizeof(T); byte += kWidth) move(staged + byte * Tile::kRows, byte / sizeof(T));
}

template <class Tile, class P, class Store>
__device__ void consume(Store& shared, const CUtensorMap& out_map, const CUtensorMap& residual_map, const P& p,
                        const Schedule& schedule, int group) {
  using Out = typename P::Out;
  using Residual = typename P::Residual;
  constexpr int kTurn = 1, kOwn = 3, kTeams = Tile::kTeams;
  constexpr bool kFolds = P::kFoldsIn || P::kFoldsResidual;
  constexpr int kColumnsEach = ceil_div(Tile::kN, 128);
  const int thread = threadIdx.x % 128, lane = thread % 32;
  const int first_row = thread / 32 * 16 + lane / 4, first_column = lane % 4 * 2;
  const int team = kTeams > 1 ? group / Tile::kSharers : 0, row_offset = (group - team * Tile::kSharers) * Tile::kRows;
  uint8_t *staged = shared.out[group], *staged_residual = staged + Store::kResidualOffset;
  Ring<Store::kStages> ring;
  int residual_phase = 0;
  const auto [first_tile, split] = schedule.start<Tile>();
  if (kTeams > 1) ring.skip(team * schedule.steps);
  wait_for_inputs();

  for (int tile = first_tile + team * gridDim.x; tile < schedule.tiles; tile += kTeams * gridDim.x) {
    const auto place = schedule.place(tile);
    const int row = place.row * Tile::kM + row_offset, column = place.column * Tile::kN;
    if (P::kResidual && thread == 0 && split == 0) {
      cute::tma_store_wait<0>();
      shared.residual[group].arrive_and_expect_tx(Store::kResidualBytes);
      for_each_box<Tile, Residual>(staged_residual, [&](uint8_t* box, int offset) {
        tma_load(residual_map, shared.residual[group], box, column + offset, row, place.matrix);
      });
    }
    const auto own_row = [&](int i) { return row + i / 2 * 64 + i % 2 * 8 + first_row; };
    // Nothing uses these before the mainloop is done, so that it does not wait for them.
    typename P::Real bias[kColumnsEach] = {}, gain[kColumnsEach];
    RowMoments<kFolds ? P::kFoldedChannels : 128> moments[2 * Tile::kSlabs];
    float scale[kColumnsEach], row_scale[Tile::kSlabs][2];
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) {
      const int n = min(column + thread + 128 * i, int(p.n) - 1);
      if (p.bias) bias[i] = p.bias[n];
      if constexpr (P::kScaled) scale[i] = p.column_scale(place.matrix, n);
      if constexpr (P::kFoldsResidual) gain[i] = p.norm.gain[n];
    }
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
      if constexpr (P::kScaled) row_scale[i / 2][i % 2] = p.row_scale(place.matrix, min(own_row(i), int(p.m) - 1));
      if constexpr (kFolds) moments[i].read(p.norm.moments, min(own_row(i), int(p.m) - 1));
    }

    Accumulators<Tile, P> acc;
    float totals[Tile::kN / 2] = {};
    if (kTeams > 1 && tile != first_tile) sync_threads(kTurn + team, 128 * Tile::kGroups);
    int previous = 0;
    if constexpr (P::kBlockScaled) {
      // A narrow tile's wgmma is shorter than the wait for it, so several run at a time.
      constexpr int kTogether = Tile::kN <= 64 ? 3 : 1;
      int left = schedule.steps;
      if constexpr (kTogether > 1) {
        for (; left >= kTogether; left -= kTogether)
          add_blocks<Tile, P, kTogether>(totals, shared, ring, row_offset, first_row);
      }
      for (; left; --left) add_blocks<Tile, P, 1>(totals, shared, ring, row_offset, first_row);
    } else {
      for (int step = 0; step < schedule.steps; ++step, previous = ring.stage, ring.next()) {
        start_step<Tile, P>(acc, shared, ring, row_offset, step);
        cute::warpgroup_wait<1>();
        if (step > 0 && lane == 0) shared.empty[previous].arrive();
      }
    }
    if (kTeams > 1) {
      if (tile + gridDim.x < schedule.tiles) signal_threads(kTurn + 1 - team, 128 * Tile::kGroups);
      ring.skip(schedule.steps);
    }
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) {
      if (thread + 128 * i >= Tile::kN) break;
      shared.bias[group][thread + 128 * i] = float(bias[i]);
      if constexpr (P::kScaled) shared.scale[group][thread + 128 * i] = p.alpha * scale[i];
      if constexpr (P::kFoldsResidual) shared.scale[group][thread + 128 * i] = float(gain[i]);
    }
    Standardizer norms[2 * Tile::kSlabs];
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs && kFolds; ++i) norms[i] = moments[i].standardizer(p.norm.epsilon);
    if (!P::kResidual && thread == 0) cute::tma_store_wait<0>();
    sync_threads(kOwn + group, 128);
    if constexpr (!P::kBlockScaled) {
      cute::warpgroup_wait<0>();
      fence_registers(acc);
      if (lane == 0) shared.empty[previous].arrive();
    }
    if (Tile::kSplits && schedule.splits > 1) {
      const auto split_k = schedule.split_k<Tile>(shared);
      P::kBlockScaled ? split_k.reduce_to_first(totals) : split_k.reduce_to_first(acc[0]);
      if (split) return;
    }
    if (P::kResidual) shared.residual[group].wait(residual_phase), residual_phase ^= 1;

    const auto results_at = [&](int i, int j) { return staged_pair<Tile, Out>(staged, first_row, first_column, i, j); };
    const int slots = min(Tile::kN, int(p.n) - column) / kSlotColumns;
    Moments out_moments[2 * Tile::kSlabs];
    __half2 activated[2 * Tile::kSlabs][Tile::kN / 8];
#pragma unroll
    for (int j = 0; j < Tile::kN / 8; ++j) {
      const auto biases = load<2>(&shared.bias[group][8 * j + first_column]);
      Vec<float, 2> scales;
      if constexpr (P::kScaled || P::kFoldsResidual) scales = load<2>(&shared.scale[group][8 * j + first_column]);
#pragma unroll
      for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
        Vec<float, 2> pair, residuals{};
        if constexpr (P::kResidual)
          residuals = load_floats<2>(staged_pair<Tile, Residual>(staged_residual, first_row, first_column, i, j));
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const int at = 4 * j + i % 2 * 2 + e;
          const float sum = P::kBlockScaled ? totals[at] : as_float(acc[i / 2][at]);
          const float scale = P::kScaled ? row_scale[i / 2][i % 2] * scales[e] : P::kFoldsIn ? norms[i].factor : 1.f;
          if constexpr (P::kFoldsResidual)
            residuals[e] = fmaf(residuals[e], norms[i].factor, norms[i].offset) * scales[e];
          pair[e] = P::kQuantizes ? fmaf(sum, scale, biases[e]) : p.epilogue(sum, scale, biases[e], residuals[e]);
          if (P::kHasMoments && 8 * j / kSlotColumns < slots) out_moments[i].add(pair[e]);
        }
        if constexpr (P::kQuantizes) {
          static_assert(P::kGelu);
          activated[i][j] = coarse_gelu(pair[0], pair[1]);
        } else {
          store(results_at(i, j), convert<Out>(pair));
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
        if (lane % 4 == 0 && own_row(i) < p.m) p.out_scales[place.column * p.scale_pitch() + own_row(i)] = scale;
#pragma unroll
        for (int j = 0; j < Tile::kN / 8; j += 2) {
          const uint32_t four = block.quantize(activated[i][j], activated[i][j + 1]);
          *reinterpret_cast<uint16_t*>(results_at(i, j)) = four;
          *reinterpret_cast<uint16_t*>(results_at(i, j + 1)) = four >> 16;
        }
      }
    }
    cute::tma_store_fence();
    sync_threads(kOwn + group, 128);
    if (thread == 0) {
      for_each_box<Tile, Out>(
          staged, [&](uint8_t* box, int offset) { tma_store(out_map, box, column + offset, row, place.matrix); });
      cute::tma_store_arrive();
    }
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs && P::kHasMoments; ++i) {
      Moments* to = p.out_moments + (own_row(i) * p.n + column) / kSlotColumns;
      out_moments[i].write(own_row(i) < p.m ? to : nullptr, slots);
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
  using Store = Storage<Tile, P>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Store& shared = *reinterpret_cast<Store*>(memory);
  if (threadIdx.x < Store::kStages) {
    shared.full[threadIdx.x].init(Store::kProducers);
    shared.empty[threadIdx.x].init((P::kBlockScaled ? 32 : 4) * Tile::kSharers);
    if (threadIdx.x < Tile::kGroups) shared.residual[threadIdx.x].init(1);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    for (const CUtensorMap* map : {&b, &a, &out, &residual}) cute::prefetch_tma_descriptor(map);
  }
  const auto split_k = schedule.split_k<Tile>(shared);
  split_k.open();
  __syncthreads();
  split_k.wait_until_open();
  const int group = warpgroup_index();
  if (group == 0) {
    cutlass::arch::warpgroup_reg_dealloc<Tile::kGroups == 2 ? 40 : 32>();
    const int role = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x % 32 == 0 && role < Store::kProducers) produce<Tile>(shared, role ? b : a, p, schedule, role);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Tile::kGroups == 2 ? 232 : 160>();
    consume<Tile>(shared, out, residual, p, schedule, group - 1);
  }
#endif
}

// Returns the split-K factor: the number of blocks that share a tile's steps.
template <class Tile>
int splits_of(int64_t tiles, int64_t steps) {
  for (int splits : {4, 2}) {
    if (Tile::kSplits && tiles * splits <= sm_count() && steps % splits == 0 && steps >= 6 * splits) return splits;
  }
  return 1;
}

template <class P>
CUtensorMap map_of_a(const P& p, int rows) {
  if constexpr (P::kImplicit) {
    return p.map_of_a(rows);
  } else {
    return tensor_map(p.a, p.stacked_a ? p.matrices : 1, p.m, p.k, p.k, rows, 128);
  }
}

template <class Tile, class P>
void run(const P& p, cudaStream_t stream) {
  using Store = Storage<Tile, P>;
  static_assert(Store::kStages >= Tile::kGroups && sizeof(Store) <= kHopperShared);
  const int64_t rows = ceil_div(p.m, Tile::kM), columns = ceil_div(p.n, Tile::kN);
  const int64_t tiles = p.matrices * rows * columns, panel = columns <= 24 ? columns : 12;
  require(tiles < INT32_MAX / 2, "the GEMM has too many tiles");
  const int steps = p.steps(), splits = splits_of<Tile>(tiles, steps);
  Schedule schedule{int(tiles), steps / splits, splits};
  schedule.per_matrix = rows * columns, schedule.per_panel = rows * panel, schedule.whole_panels = columns / panel;
  schedule.panel_width = panel, schedule.last_width = std::max<int64_t>(columns % panel, 1);
  const Grid grid{std::min<int64_t>(tiles * splits, sm_count()), 128 * (Tile::kGroups + 1),
                  sizeof(Store) + inbox_bytes(splits, Tile::kAccumulatorBytes), splits};
  const auto result = [&](auto* data) {
    return tensor_map(data, p.matrices, p.m, p.n, p.n, Tile::kRows, swizzle_width(Tile::kN * sizeof(*data)));
  };
  enqueue(gemm_kernel<Tile, P>, grid, stream, map_of_a(p, Tile::kM),
          tensor_map(p.b, p.stacked_b ? p.matrices : 1, p.b_rows(), p.k, p.k, Tile::kN, 128), result(p.out),
          P::kResidual ? result(p.residual) : result(p.out), p, schedule);
}

// Estimates a tile's time in clock cycles, to rank the tiles. docs/performance.md says how well it does.
template <class Tile, class P>
double cost(const P& p) {
  const double tiles = double(p.matrices) * ceil_div(p.m, Tile::kM) * ceil_div(p.n, Tile::kN);
  const double rounds = std::ceil(tiles / sm_count()), steps = p.steps();
  const double loads = (0.5 + 1.8 * std::min(tiles / sm_count(), 1.)) * (std::min<int64_t>(Tile::kM, p.m) + Tile::kN);
  const double latency = P::kBlockScaled ? 2.8 * Tile::kN : P::kImplicit ? 260. * 128 / P::kBoxBytes : 80.;
  const double mainloop = steps * std::max({Tile::kM * Tile::kN / 32., loads, latency});
  const double epilogue = (930 + Tile::kRows * Tile::kN * (P::kGelu ? 0.21 : 0.048)) * Tile::kSharers;
  if (Tile::kTeams == 1) return rounds * (mainloop + epilogue);
  return mainloop + epilogue + (rounds - 1) * std::max(mainloop, (mainloop + epilogue) / 2);
}

template <class... Tiles>
struct TileList {
  static std::vector<GemmTactic> tactics() {
    int index = 0;
    return {GemmTactic{/*cublaslt=*/false, /*candidate=*/0, index++, Tiles::name}...};
  }

  // Launches the tactic's tile or, if it has none, the one with the lowest estimated cost.
  template <class P>
  static void launch(const P& p, const GemmTactic& tactic, cudaStream_t stream) {
    const double costs[] = {cost<Tiles>(p)...};
    void (*const runs[])(const P&, cudaStream_t) = {run<Tiles, P>...};
    runs[tactic.tile < 0 ? std::min_element(costs, std::end(costs)) - costs : tactic.tile](p, stream);
  }
};

using AnyTile = TileList<Tile<2, 128, 1, 2>, Tile<2, 96, 1, 2>, Tile<1, 96, 1, 2>, Tile<1, 64, 1, 2>, Tile<1, 32, 1, 2>,
                         Tile<1, 256, 2, 1>, Tile<1, 192, 2, 1>, Tile<1, 128, 2, 1>, Tile<1, 96, 2, 1>,
                         Tile<1, 128, 3, 1>, Tile<1, 96, 3, 1>, Tile<1, 192, 3, 1>>;
using BlockedTile = TileList<Tile<1, 192, 2, 1>, Tile<1, 128, 2, 1>, Tile<1, 96, 2, 1>, Tile<1, 128, 3, 1>,
                             Tile<1, 96, 3, 1>, Tile<1, 64, 1, 2>, Tile<1, 32, 1, 2>>;
using QuantizingTile =
    TileList<Tile<2, kBlock, 1, 2>, Tile<1, kBlock, 1, 2>, Tile<1, kBlock, 2, 1>, Tile<1, kBlock, 3, 1>>;
template <class P>
using Tiles =
    std::conditional_t<P::kBlockScaled, BlockedTile, std::conditional_t<P::kQuantizes, QuantizingTile, AnyTile>>;

// The tensor cores keep about 14 bits of an fp8 GEMM's accumulator and truncate the rest, so a sum of like-signed
// terms falls short in proportion to its depth. Promoting partial results to float32 costs speed, so it starts beyond
// the depths of ordinary layers, whose terms have mixed signs.
constexpr int64_t kMaxFp8K = 4096;

// Whether one accumulator can take the GEMM's whole depth. Blocks with their own scales are added up in float32.
template <class P>
bool accumulates(const P& p) {
  return !P::kScaled || P::kBlockScaled || p.k <= (std::is_same_v<typename P::In, int8_t> ? kMaxInt8K : kMaxFp8K);
}

// TMA needs rows of whole 16 bytes, and coordinates that fit an int. The caller checks that pointers are aligned too.
template <class P>
bool fits(const P& p) {
  return on_hopper() && accumulates(p) && aligned(16, p.k * sizeof(*p.a), p.n * sizeof(*p.out)) &&
         std::max({p.m, p.n, p.k}) < INT32_MAX - 256;
}

}  // namespace pipeline::sm90
