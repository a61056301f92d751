// Attention with an online softmax, as in FlashAttention-2, for every architecture. The scores stay in registers.
//
// A block of four warps takes 64 * kStrips queries of one head, and walks over the keys in tiles. The values of a tile
// are copied to shared memory while its scores are computed, and the next keys while the values are mixed. Heads are
// padded with zeros to a multiple of 16 channels there. Long sequences are bound by mma.sync and the exponentials,
// and short ones by reading q, k and v.
#pragma once

#include "attention/products.cuh"
#include "attention/softmax.cuh"

namespace pipeline {

template <class P, int kStrips>
struct FlashAttention {
  using T = typename P::T;
  static constexpr int kThreads = 128, kQueries = 64 * kStrips, kWidth = 16 / sizeof(T);
  static constexpr int kDepth = round_up(P::kDepth, 16), kValueDepth = round_up(P::kValueDepth, 16);
  // The 16 bytes more spread a column over the banks. The tile of keys is what fits the 64 KiB of sm_75.
  static constexpr int kPitch = (kDepth > kValueDepth ? kDepth : kValueDepth) + kWidth;
  static constexpr int kKeys = sizeof(T) == 2 ? 64 : kPitch > 96 ? 16 : 32;
  // This many blocks should fit an SM's registers. Left alone, the compiler fills them with loads of the mask.
  static constexpr int kResident = kStrips > 1 || kPitch > 72 ? 2 : 3;
  using Products = std::conditional_t<sizeof(T) == 2, MmaProducts<T, kStrips, kKeys, kDepth, kValueDepth, kPitch>,
                                      SimtProducts<T, kStrips, kKeys, kDepth, kValueDepth, kPitch>>;
  using Softmax = OnlineSoftmax<P, kStrips, kKeys>;
  static constexpr int kRows = Softmax::kRows, kColumns = Softmax::kColumns;

  struct Shared {
    T queries[kQueries * kPitch], keys[kKeys * kPitch], values[kKeys * kPitch];
    float key_factors[kKeys];
  };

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
    const auto inverse_norm_of = [](const T* tile, int row) {
      return inverse_norm<T, kDepth>([&](int channel) { return tile + row * kPitch + channel; });
    };
    float factors[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      factors[r] = P::kCosine ? scale * inverse_norm_of(own_rows, 8 * r + lane / 4) : scale;
    }

    Softmax softmax;
    for (int start = 0; start < end; start += kKeys) {
      const bool works = first_query < p.queries && !(p.causal && start >= first_query + 16 * kStrips);
      fetch<kKeys, P::kValueDepth>(shared.values, values + start * p.v.token_stride, p.v.token_stride, end - start,
                                   wide);
      if (P::kCosine && threadIdx.x < kKeys) {
        shared.key_factors[threadIdx.x] = inverse_norm_of(shared.keys, threadIdx.x);
      }
      typename Softmax::Scores scores = {};
      if (works) products.score(scores, shared.keys);
      wait_for_copies();
      __syncthreads();  // the values are there, and every warp is done with the keys

      const int next = start + kKeys;
      if (next < end) {
        fetch<kKeys, P::kDepth>(shared.keys, keys + next * p.k.token_stride, p.k.token_stride, end - next, wide);
      }
      if (works) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          float terms[kColumns];
          Softmax::load_terms(terms, p, batch, head, first_query, r, start);
          Softmax::adjust(scores, r, factors[r], terms, [&](int c) { return shared.key_factors[Softmax::key_of(c)]; });
          softmax.update(scores, r, p, first_query, start, scale);
        }
        products.mix(softmax.acc, scores, shared.values);
      }
      if (next < end) {
        wait_for_copies();
        __syncthreads();  // the next keys are there, and every warp is done with the values
      }
    }
    softmax.template write<kPitch>(p, p.out.at(batch, first_query, head), p.queries - first_query, own_rows, wide);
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
  enqueue(flash_attention_kernel<P, kStrips>, {blocks, Flash::kThreads, sizeof(typename Flash::Shared)}, stream, p,
          p.wide());
}

}  // namespace pipeline
