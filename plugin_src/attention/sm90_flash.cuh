// Attention with an online softmax on Hopper, for 16-bit heads whose channels are a multiple of 8.
//
// Each of a block's warpgroups takes 64 queries of one head. TMA brings the keys and the values in tiles, through two
// stages each, and pads heads with zeros to a multiple of 16 channels. The last warp to finish with a stage refills it,
// so no warp is set aside to produce, and none waits for another. While one warpgroup is in its softmax, the others on
// the SM use the tensor cores. Long sequences are bound by the softmax's instructions, and short ones by latency.
#pragma once

#include <cmath>

#include "arch/sm90/instructions.cuh"
#include "attention/softmax.cuh"

namespace pipeline::sm90_attention {

// kTokens rows of one head in shared memory, as boxes of kWidth bytes of each row.
template <class T, int kChannels, int kTokens>
struct alignas(1024) HeadTile {
  static constexpr int kRowBytes = round_up(kChannels, 16) * sizeof(T), kWidth = swizzle_width(kRowBytes);
  static constexpr int kBytes = kRowBytes * kTokens;
  uint8_t bytes[kBytes];

  static CUtensorMap map(const Heads<const T>& from, int batch, int tokens, int heads) {
    return tensor_map(from.data, kChannels, kWidth,
                      {{heads, from.head_stride}, {tokens, from.token_stride, kTokens}, {batch, from.batch_stride}});
  }
  __device__ void fetch(const CUtensorMap& map, Barrier& done, int batch, int token, int head) {
    done.arrive_and_expect_tx(kBytes);
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += kWidth) {
      cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&done),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), bytes + byte * kTokens,
                                   byte / sizeof(T), head, token, batch);
    }
  }
  // Returns the descriptor of the 32 bytes of each row from `byte` on.
  __device__ uint64_t descriptor(int byte) const {
    return tile_descriptor<kWidth>(bytes) + (byte / kWidth * kTokens * kWidth + byte % kWidth) / 16;
  }
  __device__ float inverse_norm_of(int token) const {
    return inverse_norm<T, kChannels>([&](int channel) {
      return reinterpret_cast<const T*>(bytes + swizzled<kWidth, kTokens>(token, channel * sizeof(T)));
    });
  }
};

template <class P, int kGroups_, int kKeys_>
struct Flash {
  using T = typename P::T;
  static constexpr int kGroups = kGroups_, kKeys = kKeys_, kQueries = 64 * kGroups;
  using Softmax = OnlineSoftmax<P, 1, kKeys>;
  using Queries = HeadTile<T, P::kDepth, 64>;
  using Keys = HeadTile<T, P::kDepth, kKeys>;
  using Values = HeadTile<T, P::kValueDepth, kKeys>;
  static constexpr int kColumns = Softmax::kColumns, kValueDepth = Softmax::kValueDepth, kOutPitch = kValueDepth + 8;
  static constexpr int kTermRows = P::kTermsByQuery ? 2 : 1;

  struct Shared {
    union {
      Queries queries;
      T results[64 * kOutPitch];
    } own[kGroups];
    Keys keys[2];
    Values values[2];
    Barrier has_queries[kGroups], has_keys[2], has_values[2];
    unsigned finished[2];  // how many warps are done with a stage
  };

  // A thread holds the scores, the results and the terms, and about 32 registers besides.
  static constexpr int kRegisters = (2 + P::kTerms * kTermRows) * kColumns + kValueDepth / 2 + 32 + 16 * P::kCosine;
  static constexpr int kResident =
      std::min<int>(512 / (kGroups * round_up(kRegisters, 8)), kHopperShared / (sizeof(Shared) + 1024));
  static constexpr bool kFits = kResident > 0 && kRegisters <= 255;

  __device__ static void run(const CUtensorMap& q, const CUtensorMap& k, const CUtensorMap& v, const P& p,
                             Shared& shared) {
    const int group = warpgroup_index(), lane = threadIdx.x % 32, own = threadIdx.x % 128 / 32 * 16;
    // A causal mask leaves the last queries the most keys, so those of every head start first.
    const unsigned tiles = ceil_div(p.queries, kQueries), within = blockIdx.x % (tiles * p.heads);
    const int first = (tiles - 1 - (p.causal ? within / p.heads : within % tiles)) * kQueries;
    const int head = p.causal ? within % p.heads : within / tiles, batch = blockIdx.x / (tiles * p.heads);
    const int end = p.causal ? min(p.keys, first + kQueries) : p.keys, first_query = first + 64 * group + own;
    const int groups = min(kGroups, ceil_div(p.queries - first, 64));
    const auto fetch = [&](auto& stages, const CUtensorMap& map, Barrier(&done)[2], int step) {
      if (step * kKeys < end) stages[step % 2].fetch(map, done[step % 2], batch, step * kKeys, head / p.group);
    };
    if (threadIdx.x == 0) {
      for (Barrier& one : shared.has_queries) one.init(1);
      for (int i = 0; i < 2; ++i) shared.has_keys[i].init(1), shared.has_values[i].init(1), shared.finished[i] = 0;
      cutlass::arch::fence_barrier_init();
    } else if (threadIdx.x == 32) {
      for (const CUtensorMap* map : {&q, &k, &v}) cute::prefetch_tma_descriptor(map);
    }
    const float scale = p.scales[head];
    __syncthreads();
    wait_for_inputs();
    if (group >= groups) return;
    Queries& queries = shared.own[group].queries;
    if (threadIdx.x % 128 == 0) queries.fetch(q, shared.has_queries[group], batch, first_query, head);
    if (threadIdx.x == 32) fetch(shared.keys, k, shared.has_keys, 0), fetch(shared.keys, k, shared.has_keys, 1);
    if (threadIdx.x == 64) fetch(shared.values, v, shared.has_values, 0), fetch(shared.values, v, shared.has_values, 1);
    __syncwarp();

    Softmax softmax;
    auto& acc = reinterpret_cast<float (&)[kValueDepth / 2]>(softmax.acc);
    float factors[2] = {scale, scale};
    for (int step = 0, start = 0; start < end; ++step, start += kKeys) {
      const int stage = step % 2, phase = step / 2 % 2;
      float terms[kTermRows][kColumns];
#pragma unroll
      for (int r = 0; r < kTermRows; ++r) Softmax::load_terms(terms[r], p, batch, head, first_query, r, start);
      if (step == 0) shared.has_queries[group].wait(0);
      shared.has_keys[stage].wait(phase);

      typename Softmax::Scores scores;
      auto& flat = reinterpret_cast<float (&)[kKeys / 2]>(scores);
      cute::warpgroup_arrive();
#pragma unroll
      for (int byte = 0; byte < Keys::kRowBytes; byte += 32)
        Wgmma<T, kKeys>::run(flat, queries.descriptor(byte), shared.keys[stage].descriptor(byte), byte > 0);
      cute::warpgroup_commit_batch();
      float key_factors[ceil_div(kKeys, 32)];  // a lane works out those of every 32nd key
      if constexpr (P::kCosine) {
#pragma unroll
        for (int r = 0; r < 2 && step == 0; ++r) factors[r] *= queries.inverse_norm_of(own + 8 * r + lane / 4);
#pragma unroll
        for (int key = 0; key < kKeys; key += 32)
          key_factors[key / 32] = shared.keys[stage].inverse_norm_of(min(key + lane, kKeys - 1));
      }
      cute::warpgroup_wait<0>();
      fence_registers(flat);

      if (first_query < p.queries) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          Softmax::adjust(scores, r, factors[r], terms[r % kTermRows],
                          [&](int c) { return __shfl_sync(~0u, key_factors[c / 8], Softmax::key_of(c) % 32); });
          softmax.update(scores, r, p, first_query, start, scale);
        }
      }
      uint32_t weights[kKeys / 16][4];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) weights[i / 4][i % 4] = pack<T>(flat[2 * i], flat[2 * i + 1]);
      const uint64_t values = transposed_descriptor<Values::kWidth, kKeys>(shared.values[stage].bytes);
      shared.has_values[stage].wait(phase);
      fence_registers(weights), fence_registers(acc);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i)
        Wgmma<T, kValueDepth>::template run<true>(acc, weights[i], values + i * Values::kWidth, true);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      fence_registers(acc);
      const unsigned others = 4 * groups - 1;
      if (start + 2 * kKeys < end && lane == 0 && atomicInc(&shared.finished[stage], others) == others)
        fetch(shared.keys, k, shared.has_keys, step + 2), fetch(shared.values, v, shared.has_values, step + 2);
      __syncwarp();
    }
    sync_threads(1 + group, 128);  // the results take the place of the queries
    softmax.template write<kOutPitch>(p, p.out.at(batch, first_query, head), p.queries - first_query,
                                      shared.own[group].results + own * kOutPitch, true);
  }
};

template <class Tile, class P>
__global__ void __launch_bounds__(128 * Tile::kGroups, Tile::kResident)
    kernel(const __grid_constant__ CUtensorMap q, const __grid_constant__ CUtensorMap k,
           const __grid_constant__ CUtensorMap v, const __grid_constant__ P p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  Tile::run(q, k, v, p, *reinterpret_cast<typename Tile::Shared*>(memory));
#endif
}

template <class Tile, class P>
int64_t blocks_of(const P& p) {
  return int64_t(p.batch) * p.heads * ceil_div(p.queries, Tile::kQueries);
}

template <class Tile, class P>
void start(const P& p, cudaStream_t stream) {
  const Grid grid{blocks_of<Tile>(p), 128 * Tile::kGroups, sizeof(typename Tile::Shared)};
  enqueue(kernel<Tile, P>, grid.spread(/*spare=*/true), stream, Tile::Queries::map(p.q, p.batch, p.queries, p.heads),
          Tile::Keys::map(p.k, p.batch, p.keys, p.heads / p.group),
          Tile::Values::map(p.v, p.batch, p.keys, p.heads / p.group), p);
}

// Estimates a tile's time in clock cycles, to rank the tiles: its instructions, its loads from L2, or its latency.
template <class Tile, class P>
double cost(const P& p) {
  const double per_sm = std::ceil(double(blocks_of<Tile>(p)) / sm_count()), steps = ceil_div(p.keys, Tile::kKeys);
  const double groups = std::min(Tile::kGroups, ceil_div(p.queries, 64));
  const double step = 80 + Tile::kKeys * (3.5 + P::kDepth / 64.),
               loads = (Tile::Keys::kBytes + Tile::Values::kBytes) / 45.;
  const double busy = per_sm * (steps * std::max(groups * step, loads) + 300 * groups);
  return busy + std::ceil(per_sm / Tile::kResident) * (1500 + 400 * steps);
}

template <class Tile, class P>
void add_tile(std::vector<AttentionTile<P>>& all) {
  if constexpr (Tile::kFits) all.push_back({Tile::kQueries, Tile::kKeys, start<Tile, P>, cost<Tile, P>});
}

template <class P>
void add_tiles(std::vector<AttentionTile<P>>& all) {
  add_tile<Flash<P, 1, 64>>(all), add_tile<Flash<P, 1, 128>>(all);
  add_tile<Flash<P, 2, 64>>(all), add_tile<Flash<P, 2, 128>>(all);
  add_tile<Flash<P, 2, 112>>(all);
}

// Launches the tile or, if it has no kernel, the one with the lowest estimated cost. Returns false if TMA cannot read
// the operands.
template <class P>
bool launch(const P& p, AttentionTile<P> tile, cudaStream_t stream) {
  if (!p.wide() || !p.batch || !p.queries || !p.keys) return false;
  if (!tile.launch) {
    std::vector<AttentionTile<P>> all;
    add_tiles(all);
    tile = *std::min_element(all.begin(), all.end(), [&](auto& a, auto& b) { return a.cost(p) < b.cost(p); });
  }
  tile.launch(p, stream);
  return true;
}

}  // namespace pipeline::sm90_attention
