// The online softmax of the attention kernels, as one warp runs it on kStrips strips of 16 queries and on tiles of
// kKeys keys. Scores and results are accumulator fragments, which mma.sync and wgmma lay out alike (see
// arch/sm80/mma.cuh).
#pragma once

#include "attention/cosine.cuh"
#include "attention/problem.cuh"

namespace pipeline {

template <class P, int kStrips, int kKeys>
struct OnlineSoftmax {
  using T = typename P::T;
  // A lane holds parts of this many rows, which are 8 apart. Its columns are the pairs at 2 * (lane % 4) in every 8.
  static constexpr int kRows = 2 * kStrips, kColumns = kKeys / 4, kValueDepth = round_up(P::kValueDepth, 16);
  static constexpr bool kAdjusted = P::kTerms || P::kCosine;
  using Scores = float[kStrips][kKeys / 8][4];

  float acc[kStrips][kValueDepth / 8][4] = {};
  struct {
    float top = -INFINITY, sum = 0;  // over the keys so far; `sum` covers only this lane's columns
  } rows[kRows];

  template <class Fragments>
  __device__ static auto& element(Fragments& fragments, int row, int column) {
    return fragments[row / 2][column / 2][row % 2 * 2 + column % 2];
  }
  __device__ static int key_of(int column) { return column / 2 * 8 + threadIdx.x % 4 * 2 + column % 2; }
  __device__ static int query_of(const P& p, int first_query, int row) {
    return min(first_query + 8 * row + int(threadIdx.x % 32 / 4), p.queries - 1);
  }

  // Reads the sum of the bias and the mask for one row of the tile that starts at key `start`.
  __device__ static void load_terms(float (&terms)[kColumns], const P& p, int batch, int head, int first_query, int row,
                                    int start) {
    for (float& term : terms) term = -0.f;  // which the compiler knows to add nothing
    p.bias.add_to(terms, batch, head, query_of(p, first_query, row), start + key_of(0), p.keys);
    p.mask.add_to(terms, batch, head, query_of(p, first_query, row), start + key_of(0), p.keys);
  }

  // Scales a row's scores and adds its terms. If there are neither terms nor norms, `update` scales them for free.
  template <class KeyFactor>
  __device__ static void adjust(Scores& scores, int row, float factor, const float (&terms)[kColumns],
                                KeyFactor key_factor) {
    if constexpr (kAdjusted) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        float& score = element(scores, row, c);
        score = (P::kCosine ? score * key_factor(c) : score) * factor + terms[c];
      }
    }
  }

  // Turns a row's scores into weights, and shrinks what the earlier keys have given.
  __device__ void update(Scores& scores, int row, const P& p, int first_query, int start, float scale) {
    if (start + kKeys > (p.causal ? min(p.keys, first_query + 1) : p.keys)) {
      const int visible = (p.causal ? min(p.keys, query_of(p, first_query, row) + 1) : p.keys) - start - key_of(0);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        if (c / 2 * 8 + c % 2 >= visible) element(scores, row, c) = -INFINITY;
      }
    }
    auto& [top, sum] = rows[row];
    float highest = top;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) highest = fmaxf(highest, element(scores, row, c));
    highest = lanes_max<4>(highest);
    // The subtraction comes first, as a mask near the lowest float would overflow in the product.
    const float origin = highest == -INFINITY ? 0.f : highest, to_base_2 = (kAdjusted ? 1.f : scale) * 1.44269504f;
    const float shrink = fast_exp2((top - origin) * to_base_2);
    top = highest, sum *= shrink;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      float& score = element(scores, row, c);
      sum += score = fast_exp2((score - origin) * to_base_2);
    }
#pragma unroll
    for (int c = 0; c < kValueDepth / 4; ++c) element(acc, row, c) *= shrink;
  }

  // Writes the first `count` results. They go through the warp's `tile` of shared memory, so that whole sectors are
  // stored.
  template <int kPitch>
  __device__ void write(const P& p, T* to, int count, T* tile, bool wide) const {
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = lanes_sum<4>(rows[r].sum),
                  inverse = sum == 0 && p.zero_masked_rows ? 0.f : __fdividef(1.f, sum);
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
    wide ? copy(Int<16 / sizeof(T)>{}) : copy(Int<1>{});
  }
};

}  // namespace pipeline
