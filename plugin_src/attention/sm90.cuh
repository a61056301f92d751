// The attention half of a transformer block, fused into one launch on Hopper: out = residual +
// projection(attention(qkv(LayerNorm(x)))) on rows of kChannels. A warpgroup takes a window of 49 or 64 tokens, with
// heads of 32. When windows are too few to fill the GPU, a block's warpgroups share one, if its heads divide evenly
// among them.
//
// For each head the kernel makes q, k and v, keeps q in registers, passes k and v through shared memory, and parks the
// head's result there until the projection. It is bound by the tensor cores in wide stages, and by the softmax in
// narrow ones.
#pragma once

#include "attention/warp.cuh"
#include "norm/moments.cuh"
#include "transformer/sm90_fused.cuh"

namespace pipeline::fused {

// Stores a thread's 8 columns as four 8 x 8 matrices. Lane l points at row l % 8 of matrix l / 8.
template <bool kTransposed, class T>
__device__ void stmatrix(void* row, const Vec<T, 8>& v) {
  using Store = std::conditional_t<kTransposed, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
  Store::copy(pair_bits(v, 0), pair_bits(v, 1), pair_bits(v, 2), pair_bits(v, 3), *static_cast<cute::uint128_t*>(row));
}

template <class T, class E, int kChannels_, int kWindow, bool kNormalizes, bool kResidual, bool kCosine, bool kMoments>
struct Attention : Arguments<T> {
  using Warp = WarpAttention<T, kWindow>;
  static constexpr int kChannels = kChannels_, kHeads = kChannels / 32, kPiece = kChannels % 96 == 0 ? 96 : 64;
  static constexpr int kGroups = kChannels <= 192 ? 3 : 2;
  static constexpr bool kShares = kHeads % kGroups == 0;
  static constexpr int kGemms = kHeads + kChannels / kPiece;
  static constexpr int kPanelsEach = kChannels * sizeof(E) / panel_depth(kChannels * sizeof(E));
  using Qkv = Layer<E, 3 * kChannels>;
  using Projection = Layer<E, kChannels>;
  static constexpr int kNormFloats = kNormalizes ? 2 * kChannels : 0;
  static constexpr int kFloats = kNormFloats + Qkv::kFloats + Projection::kFloats;
  static constexpr int kPanelBytes = 96 * panel_depth(kChannels * sizeof(E));
  struct Own {
    uint8_t keys[64 * 64], values[32 * 128];  // [token, d] and [d, token]
    Vec<T, 8> attended[kHeads][2][128];
  };

  Windows windows;
  const float* bias;
  float scale;
  Moments* moments;  // of the result's rows, if kMoments

  template <class Each>
  __device__ static void panels(Each each) {
#pragma unroll 1
    for (int head = 0; head < kHeads; ++head) panels_of<E, 96, kChannels>(each);
#pragma unroll 1
    for (int piece = 0; piece < kChannels; piece += kPiece) panels_of<E, kPiece, kChannels>(each);
  }

  __device__ RowPair rows(int item) const {
    const auto place = windows.place(item);
    const auto row = [&](int token) { return token < Warp::kTokens ? windows.row<kWindow>(place, token) : -1; };
    return {row(upper_row()), row(upper_row() + 8)};
  }

  __device__ Warp prepare() const { return Warp(threadIdx.x % 128 / 32, windows); }

  template <class Weights>
  __device__ void run(int item, Weights& weights, const Warp& attention) const {
    const float* vectors = weights.shared.vectors;
    const int group = weights.group, step = weights.sharers, first = group % step;
    Own& own = weights.shared.own[group];
    auto& parked = weights.shared.own[group - first].attended;
    const int thread = threadIdx.x % 128, warp = thread / 32, lane = thread % 32;
    const Qkv qkv{vectors + kNormFloats};
    {
      const auto place = windows.place(item);
      const auto normed = first_operand<E, kChannels, kNormalizes, true>(this->x, rows(item), vectors, this->epsilon);
#pragma unroll 1
      for (int head = first; head < kHeads; head += step) {
        typename Wgmma<E, 96>::Accumulator acc[48];
        weights.multiply(acc, normed);
        Rows<T, 32> parts[3];
#pragma unroll
        for (int part = 0; part < 3; ++part) {
          qkv.epilogue(acc, part, part * kChannels + 32 * head, normed.scale, [&](int half, Vec<float, 8> values) {
            if (kCosine && part < 2) scale_to_length(values, part == 0 ? Warp::head_scale(bias, kHeads, head) : 1.f);
            parts[part][0][half] = convert<T>(values);
          });
        }
        float scores[32] = {};
        auto& tiles = reinterpret_cast<typename Warp::Scores&>(scores);
        Warp::load_bias(tiles, bias, head, warp);
        sync_threads(1 + group, 128);  // the last head's keys and values have been read
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int token = 16 * warp + 8 * half;
          stmatrix<false>(own.keys + swizzled<64, 64>(token + lane % 8, lane / 8 * 16), parts[1][0][half]);
          stmatrix<true>(own.values + swizzled<128, 32>(lane, 2 * token), parts[2][0][half]);
        }
        cute::tma_store_fence();
        sync_threads(1 + group, 128);

        const Operand<T, 32> queries(parts[0]);
        fence_registers(scores);
        multiply_tile<64>(scores, queries.steps, own.keys, true);
        uint32_t probabilities[4][4];
        typename Warp::Running running;
        attention.softmax(tiles, probabilities, running, 0, place, scale);
        const float2 inverse = running.inverse();
        float attended[16];
        multiply_tile<128>(attended, probabilities, own.values, false);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Vec<float, 8> values;
#pragma unroll
          for (int i = 0; i < 8; ++i)
            values[i] = attended[accumulator_index(0, half, i)] * (half ? inverse.y : inverse.x);
          store(parked[head][half][thread].at, convert<T>(values));
        }
      }
    }

    weights.join();
    if (first * kPiece >= kChannels) return;
    Rows<T, kChannels> all;
#pragma unroll
    for (int i = 0; i < 2 * kHeads; ++i) all[i / 2][i % 2] = load<8>(parked[i / 2][i % 2][thread].at);
    const Operand<E, kChannels> attended(all);
    const Projection projection{qkv.vectors + Qkv::kFloats};
    const RowPair pair = rows(item);
#pragma unroll 1
    for (int piece = first * kPiece; piece < kChannels; piece += step * kPiece) {
      Rows<T, kPiece> residual;
      if constexpr (kResidual) pair.read<kChannels, kPiece>(residual, this->residual, piece);
      typename Wgmma<E, kPiece>::Accumulator acc[kPiece / 2];
      weights.multiply(acc, attended);
      Moments sums[2];
#pragma unroll
      for (int i = 0; i < kPiece / 32; ++i) {
        projection.epilogue(acc, i, piece + 32 * i, attended.scale, [&](int half, const Vec<float, 8>& values) {
          auto results = pair.write<kChannels, kResidual>(this->out, half, piece + 32 * i, values, residual[i][half]);
          for (float result : results.at) sums[half].add(result);
        });
      }
#pragma unroll
      for (int half = 0; half < 2 && kMoments; ++half) {
        Moments* to = moments + (pair.index[half] * kChannels + piece) / kSlotColumns;
        sums[half].write(pair.index[half] >= 0 ? to : nullptr, kPiece / kSlotColumns);
      }
    }
  }

  // Scales a head of q or k, which four lanes hold, to this L2 norm.
  __device__ static void scale_to_length(Vec<float, 8>& values, float length) {
    float squares = 0;
    for (float value : values.at) squares += value * value;
    const float factor = length * inverse_norm(lanes_sum<4>(squares));
    for (float& value : values.at) value *= factor;
  }

  template <int kWidth, int kCount, int kSteps>
  __device__ static void multiply_tile(float (&acc)[kCount], const uint32_t (&a)[kSteps][4], const void* tile,
                                       bool accumulate) {
    const uint64_t b = tile_descriptor<kWidth>(tile);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) Wgmma<T, 2 * kCount>::run(acc, a[step], b + 2 * step, step || accumulate);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_registers(acc);
  }
};

}  // namespace pipeline::fused
