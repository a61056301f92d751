// Attention with an online softmax, as in FlashAttention-2, for every architecture. The scores stay in registers.
//
// A block of four warps takes 64 * kStrips queries of one head, and walks over the keys in tiles. The values of a tile
// are copied to shared memory while its scores are computed, and the next keys while the values are mixed. Heads are
// padded with zeros to a multiple of 16 channels there. Long sequences are bound by mma.sync and the exponentials,
// and short ones by reading q, k and v.
#pragma once

#include "attention/problem.cuh"
#include "attention/products.cuh"

namespace pipeline {

template <class P, int kStrips>
struct FlashAttention {
  using T = typename P::T;
  static constexpr int kThreads = 128, kQueries = 64 * kStrips, kWidth = 16 / sizeof(T);
  static constexpr int kDepth = round_up(P::kDepth, 16), kValueDepth = round_up(P::kValueDepth, 16);
  // The 16 bytes more spread a column over the banks. The tile of keys is what fits the 64 KiB of sm_75.
  static constexpr int kPitch = (kDepth > kValueDepth ? kDepth : kValueDepth) + kWidth;
  static constexpr int kKeys = sizeof(T) == 2 ? 64 : kPitch > 96 ? 16 : 32;
  // A lane holds parts of this many rows, which are 8 apart. Its columns are the pairs at 2 * (lane % 4) in every 8.
  static constexpr int kRows = 2 * kStrips, kColumns = kKeys / 4;
  // This many blocks should fit an SM's registers. Left alone, the compiler fills them with loads of the mask.
  static constexpr int kResident = kStrips > 1 || kPitch > 72 ? 2 : 3;
  using Products = std::conditional_t<sizeof(T) == 2, MmaProducts<T, kStrips, kKeys, kDepth, kValueDepth, kPitch>,
                                      SimtProducts<T, kStrips, kKeys, kDepth, kValueDepth, kPitch>>;
  using Scores = float[kStrips][kKeys / 8][4];
  using Accumulators = float[kStrips][kValueDepth / 8][4];

  struct Shared {
    T queries[kQueries * kPitch], keys[kKeys * kPitch], values[kKeys * kPitch];
    float key_factors[kKeys];
  };

  template <class Fragments>
  __device__ static auto& element(Fragments& fragments, int row, int column) {
    return fragments[row / 2][column / 2][row % 2 * 2 + column % 2];
  }

  // Starts to copy a tile of kTokens rows, of which `count` exist. What lies outside the tensor becomes zero.
  template <int kTokens, int kChannels>
  __device__ static void fetch(T* tile, const T* from, int64_t stride, int count, bool wide) {
    constexpr int kPieces = round_up(kChannels, 16) / kWidth;
    if (kChannels % kWidth == 0 && wide) {
#pragma unroll
      for (int first = 0; first < kTokens * kPieces; first += kThreads) {
        const int piece = first + threadIdx.x, token = piece / kPieces, channel = piece % kPieces * kWidth;
        if (kTokens * kPieces % kThreads != 0 && token >= kTokens) break;
        if (token < count && channel < kChannels) {
          copy_async(tile + token * kPitch + channel, from + token * stride + channel);
        } else {
          *reinterpret_cast<uint4*>(tile + token * kPitch + channel) = uint4{};
        }
      }
    } else {
#pragma unroll 1
      for (int i = threadIdx.x; i < kTokens * kPieces * kWidth; i += kThreads) {
        const int token = i / (kPieces * kWidth), channel = i % (kPieces * kWidth);
        tile[token * kPitch + channel] = token < count && channel < kChannels ? from[token * stride + channel] : T(0.f);
      }
    }
  }

  __device__ static float inverse_norm(const T* row) {
    float sum = 0;
#pragma unroll
    for (int channel = 0; channel < kDepth; channel += kWidth) {
      const auto values = load_floats<kWidth>(row + channel);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) sum = fmaf(values[e], values[e], sum);
    }
    return 1.f / fmaxf(sqrtf(sum), 1e-12f);
  }

  // The softmax of one row, over the keys so far. `sum` covers only this lane's columns.
  struct Row {
    float top = -INFINITY, sum = 0;

    // Turns a row's scores, times `scale`, into weights. Returns the factor by which the earlier weights shrink.
    __device__ float update(Scores& scores, int row, float scale) {
      float highest = top;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) highest = fmaxf(highest, element(scores, row, c));
      highest = lanes_max<4>(highest);
      // The subtraction comes first, as a mask near the lowest float would overflow in the product.
      const float origin = highest == -INFINITY ? 0.f : highest, to_base_2 = scale * 1.44269504f;
      const float shrink = fast_exp2((top - origin) * to_base_2);
      top = highest, sum *= shrink;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        float& score = element(scores, row, c);
        sum += score = fast_exp2((score - origin) * to_base_2);
      }
      return shrink;
    }
  };

  // Writes a warp's results. They go through its rows of shared memory, so that whole sectors are stored.
  __device__ static void write(const P& p, T* to, int count, const Accumulators& acc, const Row (&rows)[kRows], T* tile,
                               bool wide) {
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = lanes_sum<4>(rows[r].sum), inverse = sum == 0 && p.zero_masked_rows ? 0.f : 1.f / sum;
#pragma unroll
      for (int c = 0; c < kValueDepth / 4; c += 2) {
        const Vec<float, 2> pair{element(acc, r, c) * inverse, element(acc, r, c + 1) * inverse};
        store(tile + (8 * r + lane / 4) * kPitch + 4 * c + lane % 4 * 2, convert<T>(pair));
      }
    }
    __syncwarp();
    const auto copy = [&](auto width) {
      constexpr int kStep = decltype(width)::value, kPieces = ceil_div(P::kValueDepth, kStep);
      for (int piece = lane; piece < min(count, 16 * kStrips) * kPieces; piece += 32) {
        const int token = piece / kPieces, channel = piece % kPieces * kStep;
        store_global(to + token * p.out.token_stride + channel, load<kStep>(tile + token * kPitch + channel));
      }
    };
    wide ? copy(Int<kWidth>{}) : copy(Int<1>{});
  }

  __device__ static void run(const P& p, bool wide, Shared& shared) {
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * 16 * kStrips;
    // The last queries start first, as a causal mask leaves them the most keys.
    const int tiles = ceil_div(p.queries, kQueries), first = (tiles - 1 - blockIdx.x % tiles) * kQueries;
    const int head = blockIdx.x / tiles % p.heads, batch = blockIdx.x / tiles / p.heads;
    const int end = p.causal ? min(p.keys, first + kQueries) : p.keys, first_query = first + own;
    const T *keys = p.k.at(batch, 0, head / p.group), *values = p.v.at(batch, 0, head / p.group);
    T* const own_rows = shared.queries + own * kPitch;

    const float scale = p.scales[head];
    wait_for_inputs();
    fetch<kQueries, P::kDepth>(shared.queries, p.q.at(batch, first, head), p.q.token_stride, p.queries - first, wide);
    fetch<kKeys, P::kDepth>(shared.keys, keys, p.k.token_stride, end, wide);
    wait_for_copies();
    __syncthreads();
    const Products products(own_rows);
    float factors[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      factors[r] = P::kCosine ? scale * inverse_norm(own_rows + (8 * r + lane / 4) * kPitch) : scale;
    }

    Accumulators acc = {};
    Row rows[kRows];
    for (int start = 0; start < end; start += kKeys) {
      const bool works = first_query < p.queries && !(p.causal && start >= first_query + 16 * kStrips);
      fetch<kKeys, P::kValueDepth>(shared.values, values + start * p.v.token_stride, p.v.token_stride, end - start,
                                   wide);
      if (P::kCosine && threadIdx.x < kKeys) {
        shared.key_factors[threadIdx.x] = inverse_norm(shared.keys + threadIdx.x * kPitch);
      }
      Scores scores = {};
      if (works) products.score(scores, shared.keys);
      wait_for_copies();
      __syncthreads();  // the values are there, and every warp is done with the keys

      const int next = start + kKeys;
      if (next < end) {
        fetch<kKeys, P::kDepth>(shared.keys, keys + next * p.k.token_stride, p.k.token_stride, end - next, wide);
      }
      if (works) {
        constexpr bool kAdjusted = P::kTerms || P::kCosine;
        const bool ragged = next > p.keys || (p.causal && next > first_query + 1);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int query = min(first_query + 8 * r + lane / 4, p.queries - 1);
          const auto place = [&](int column) { return column / 2 * 8 + lane % 4 * 2 + column % 2; };
          if constexpr (kAdjusted) {
            const auto* mask = p.mask.at(batch, head, query, start + place(0));
            const auto* bias = p.bias.at(batch, head, query, start + place(0));
#pragma unroll
            for (int c = 0; c < kColumns; ++c) {
              const int step = place(c) - place(0);
              const bool exists = start + place(c) < p.keys;
              float score = element(scores, r, c) * factors[r];
              if constexpr (P::kCosine) score *= shared.key_factors[place(c)];
              element(scores, r, c) = p.mask.added(p.bias.added(score, bias, step, exists), mask, step, exists);
            }
          }
          if (ragged) {
            const int visible = (p.causal ? min(p.keys, query + 1) : p.keys) - start;
#pragma unroll
            for (int c = 0; c < kColumns; ++c) {
              if (place(c) >= visible) element(scores, r, c) = -INFINITY;
            }
          }
          const float shrink = rows[r].update(scores, r, kAdjusted ? 1.f : scale);
#pragma unroll
          for (int c = 0; c < kValueDepth / 4; ++c) element(acc, r, c) *= shrink;
        }
        products.mix(acc, scores, shared.values);
      }
      if (next < end) {
        wait_for_copies();
        __syncthreads();  // the next keys are there, and every warp is done with the values
      }
    }
    write(p, p.out.at(batch, first_query, head), p.queries - first_query, acc, rows, own_rows, wide);
  }
};

template <class P, int kStrips>
__global__ void __launch_bounds__(128, (FlashAttention<P, kStrips>::kResident))
    flash_attention_kernel(const __grid_constant__ P p, bool wide) {
  extern __shared__ __align__(1024) uint8_t memory[];
  using Flash = FlashAttention<P, kStrips>;
  Flash::run(p, wide, *reinterpret_cast<typename Flash::Shared*>(memory));
}

template <int kStrips, class P>
void flash_attention(const P& p, cudaStream_t stream) {
  using Flash = FlashAttention<P, kStrips>;
  static_assert(sizeof(typename Flash::Shared) <= 64 << 10);
  const int64_t blocks = int64_t(p.batch) * p.heads * ceil_div(p.queries, Flash::kQueries);
  const bool wide = p.q.wide() && p.k.wide() && p.v.wide() && p.out.wide();
  enqueue(flash_attention_kernel<P, kStrips>, {blocks, Flash::kThreads, sizeof(typename Flash::Shared)}, stream, p,
          wide);
}

}  // namespace pipeline
