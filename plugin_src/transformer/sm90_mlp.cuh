// The MLP half of a transformer block, fused into one launch on Hopper: out = residual + fc2(gelu(fc1(LayerNorm(x))))
// on rows of kChannels.
//
// A warpgroup takes 64 rows. The hidden activations are made and used up a chunk of columns at a time, and never leave
// registers. In 8 bits a chunk is one block with its own scale. The kernel is bound by the tensor cores in 16 bits, and
// by the GELU in 8.
#pragma once

#include "gemm/problem.cuh"
#include "transformer/sm90_fused.cuh"

namespace pipeline::fused {

template <class T, class E, int kChannels_, int kHidden, bool kNormalizes, bool kResidual>
struct Mlp : Arguments<T> {
  static constexpr bool kScaled = sizeof(E) == 1;
  static constexpr int kChannels = kChannels_, kChunk = kScaled ? kBlock : 64;
  static constexpr int kGroups = kChannels <= 128 ? 3 : 2;
  // How many of fc2's outputs one GEMM covers. 8-bit accumulators need registers beside the running total.
  static constexpr int kPiece = !kScaled ? kChannels : kChannels % 96 == 0 ? 96 : 64;
  using First = Layer<E, kHidden>;
  using Second = Layer<E, kChannels>;
  static constexpr int kNormFloats = kNormalizes ? 2 * kChannels : 0,
                       kFloats = kNormFloats + First::kFloats + Second::kFloats;
  static constexpr int kPanelBytes = std::max(kChunk * panel_depth(kChannels * sizeof(E)), kPiece * 128);
  static constexpr bool kShares = false;
  struct Own {};

  int64_t count;

  template <class Each>
  __device__ static void panels(Each each) {
#pragma unroll 1
    for (int column = 0; column < kHidden; column += kChunk) {
      panels_of<E, kChunk, kChannels>(each);
#pragma unroll 1
      for (int piece = 0; piece < kChannels; piece += kPiece) panels_of<E, kPiece, kChunk>(each);
    }
  }

  __device__ RowPair rows(int item) const {
    const int64_t row = 64 * int64_t(item) + upper_row();
    return {row < count ? row : -1, row + 8 < count ? row + 8 : -1};
  }

  __device__ Own prepare() const { return {}; }

  template <class Weights>
  __device__ void run(int item, Weights& weights, Own) const {
    const float* vectors = weights.shared.vectors;
    const First first{vectors + kNormFloats};
    const Second second{first.vectors + First::kFloats};
    const auto normed = first_operand<E, kChannels, kNormalizes, false>(this->x, rows(item), vectors, this->epsilon);
    float total[kChannels / 2] = {};
#pragma unroll 1
    for (int column = 0; column < kHidden; column += kChunk) {
      typename Wgmma<E, kChunk>::Accumulator acc[kChunk / 2];
      weights.multiply(acc, normed);
      Rows<T, kChunk> activated;
#pragma unroll
      for (int group = 0; group < kChunk / 32; ++group) {
        first.epilogue(acc, group, column + 32 * group, normed.scale, [&](int half, const Vec<float, 8>& values) {
#pragma unroll
          for (int i = 0; i < 8; i += 2) {
            if constexpr (kScaled) {
              reinterpret_cast<__half2&>(activated[group][half][i]) = coarse_gelu(values[i], values[i + 1]);
            } else {
              reinterpret_cast<uint32_t&>(activated[group][half][i]) =
                  pack<T>(gelu<T, kNormalizes>(values[i]), gelu<T, kNormalizes>(values[i + 1]));
            }
          }
        });
      }
      const Operand<E, kChunk> hidden(activated);
      if constexpr (kScaled) {
#pragma unroll
        for (int piece = 0; piece < kChannels; piece += kPiece) {
          typename Wgmma<E, kPiece>::Accumulator part[kPiece / 2];
          weights.multiply(part, hidden);
#pragma unroll
          for (int i = 0; i < kPiece / 2; ++i) total[piece / 2 + i] += hidden.scale[i / 2 % 2] * as_float(part[i]);
        }
      } else {
        weights.multiply(total, hidden, true);
      }
    }
    const RowPair own = rows(item);
    Rows<T, kChannels> residual;
    if constexpr (kResidual) own.read<kChannels, kChannels>(residual, this->residual);
#pragma unroll
    for (int group = 0; group < kChannels / 32; ++group) {
      second.epilogue(total, group, 32 * group, {1, 1}, [&](int half, const Vec<float, 8>& values) {
        own.write<kChannels, kResidual>(this->out, half, 32 * group, values, residual[group][half]);
      });
    }
  }
};

}  // namespace pipeline::fused
