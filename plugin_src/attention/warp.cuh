// The steps of window attention that one warp does in registers, for 16 queries of a window with kWindow^2 tokens.
#pragma once

#include <cfloat>

#include "arch/sm80/mma.cuh"
#include "attention/cosine.cuh"
#include "layout/windows.cuh"

namespace pipeline {

constexpr float kLog2e = 1.44269504f;
constexpr float kMasked = -100.f;  // what Swin adds to the score of two tokens that the shift brought together

// Maps the index of a window to its image and its place there.
struct Windows {
  WindowGrid grid;
  Div32 per_image;
  int count, shift, down;
  // For each lane of four, a bit for each of its keys that lies past the seam of the shift. Windows of up to 16.
  uint64_t past_y[4] = {}, past_x[4] = {};

  Windows(int64_t images, int64_t height, int64_t width, int size, int shift)
      : grid(height, width, size, shift),
        per_image(grid.padded_tokens.value / (size * size)),
        count(images * per_image.value),
        shift(shift),
        down(ceil_div(height, size)) {
    require(images * per_image.value < INT32_MAX / 2, "too many windows");
    for (int key = 0; key < std::min(size * size, 256); ++key) {
      const int lane = key % 8 / 2, bit = key / 8 * 2 + key % 2;
      past_y[lane] |= uint64_t(key / size >= size - shift) << bit;
      past_x[lane] |= uint64_t(key % size >= size - shift) << bit;
    }
  }

  struct Place {
    uint32_t image, down, along;
    bool wraps_y, wraps_x;
  };
  __device__ Place place(int window) const {
    const auto [image, which] = per_image.divide(window);
    const auto [y, x] = grid.across.divide(which);
    return {image, y, x, shift > 0 && y + 1 == down, shift > 0 && x + 1 == grid.across.value};
  }
  // The map's row for a token of a window, or -1 if it is padding.
  template <int kWindow>
  __device__ int64_t row(const Place& place, int token) const {
    return grid.row(place.image, place.down, place.along, token / kWindow, token % kWindow);
  }
};

template <class T, int kWindow>
struct WarpAttention {
  static constexpr int kTokens = kWindow * kWindow;
  static constexpr int kKeyTiles = ceil_div(kTokens, 8), kQueryTiles = ceil_div(kTokens, 16);
  using Scores = float[kKeyTiles][4];
  using Bits = std::conditional_t<kKeyTiles <= 16, uint32_t, uint64_t>;

  // For each of the lane's two queries, a bit for each of its keys that lies across the seam of the shift.
  Bits across_y[2], across_x[2];

  __device__ WarpAttention(int tile, const Windows& windows) {
    const int lane = threadIdx.x % 32, seam = kWindow - windows.shift;
    const Bits past_y = windows.past_y[lane % 4], past_x = windows.past_x[lane % 4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = tile * 16 + half * 8 + lane / 4;
      across_y[half] = query >= seam * kWindow ? ~past_y : past_y;
      across_x[half] = query % kWindow >= seam ? ~past_x : past_x;
    }
  }

  // The bias is in fragment order, [heads, kQueryTiles, kKeyTiles, lane, 4]. It is divided by the scale, and is -inf
  // for the keys that fill up the last tile.
  __device__ static int64_t bias_index(int head, int query, int key) {
    const int64_t tile = (int64_t(head) * kQueryTiles + query / 16) * kKeyTiles + key / 8;
    return tile * 128 + query % 8 * 16 + key % 8 / 2 * 4 + query % 16 / 8 * 2 + key % 2;
  }
  // In cosine attention the scale is 1, and each head's own comes after the bias. It is the length that q is given.
  __device__ static float head_scale(const float* bias, int heads, int head) {
    return __ldg(bias + bias_index(heads, 0, 0) + head);
  }
  __device__ static void load_bias(Scores& to, const float* bias, int head, int tile) {
    const float4* from =
        reinterpret_cast<const float4*>(bias) + (head * kQueryTiles + tile) * kKeyTiles * 32 + threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) {
      const float4 four = __ldg(from + 32 * j);
      to[j][0] = four.x, to[j][1] = four.y, to[j][2] = four.z, to[j][3] = four.w;
    }
  }

  // The state of an online softmax, for the lane's two queries.
  struct Running {
    float top[2], shrink[2];  // what was summed before the last chunk must be multiplied by `shrink`
    float sums[4] = {};       // as the accumulators of an MMA with ones, which takes fewer instructions

    __device__ float2 inverse() const { return {__fdividef(1.f, sums[0]), __fdividef(1.f, sums[2])}; }
  };

  // Masks the scores of a chunk of key tiles, from `first`, and turns them into unnormalised weights, as A fragments.
  template <int kTiles>
  __device__ void softmax(float (&scores)[kTiles][4], uint32_t (&weights)[ceil_div(kTiles, 2)][4], Running& running,
                          int first, const Windows::Place& place, float scale) const {
    constexpr int kSteps = ceil_div(kTiles, 2);
    if (place.wraps_y || place.wraps_x) {
      const float masked = __fdividef(kMasked, scale);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Bits apart = (place.wraps_y ? across_y[half] : 0) | (place.wraps_x ? across_x[half] : 0);
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          if (apart >> (2 * first + i) & 1) scores[i / 2][2 * half + i % 2] += masked;
        }
      }
    }
    scale *= kLog2e;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = -INFINITY;
#pragma unroll
      for (int j = 0; j < kTiles; ++j) top = fmaxf(top, fmaxf(scores[j][2 * half], scores[j][2 * half + 1]));
      top = lanes_max<4>(top) * scale;
      if (kTiles < kKeyTiles) top = fmaxf(top, first == 0 ? -FLT_MAX : running.top[half]);
      if (first > 0) running.sums[2 * half] *= running.shrink[half] = fast_exp2(running.top[half] - top);
      running.top[half] = top;
      weights[kSteps - 1][2 + half] = 0;
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        const float low = fast_exp2(fmaf(scores[j][2 * half], scale, -top));
        const bool real = 8 * (first + j) + 1 < kTokens;
        const float high = real ? fast_exp2(fmaf(scores[j][2 * half + 1], scale, -top)) : 0.f;
        weights[j / 2][j % 2 * 2 + half] = pack<T>(low, high);
      }
    }
#pragma unroll
    for (int j = 0; j < kSteps; ++j) mma<T>(running.sums, weights[j], pack<T>(1, 1), pack<T>(1, 1));
  }
};

}  // namespace pipeline
