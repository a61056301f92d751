// softmax(q k^T * scale + position bias + shift mask) v in each window, from qkv [rows, 3 * heads * kHeadDim]. Rows are
// in window order or, with kMapOrder, in the feature map's, so that the padding, the shift, the partition and their
// inverses cost nothing. With kCosine, q and k are normalised first.
//
// On tensor cores, a block keeps one head's bias in registers and walks over windows, with a warp for each 16 queries,
// while the next window streams into shared memory. That kernel is bound by memory. A window of 12 would leave an SM
// registers for only one block. So where two fit into shared memory, the bias stays there in 16 bits, and an online
// softmax takes the keys in chunks.
//
// Other cases take a SIMT kernel, with a thread for each query, which is bound by its reads of the keys and values from
// shared memory.
#pragma once

#include "attention/warp.cuh"

namespace pipeline {

template <class Attention, bool kChunked>
__global__ void __launch_bounds__(32 * Attention::kWarps, kChunked ? 2 : 0)
    window_attention_kernel(const __grid_constant__ Attention attention) {
  attention.template on_tensor_cores<kChunked>();
}

template <class Attention>
__global__ void __launch_bounds__(Attention::kSimtThreads)
    simt_window_kernel(const __grid_constant__ Attention attention) {
  attention.on_cuda_cores();
}

template <class T, int kWindow, int kHeadDim, bool kMapOrder, bool kCosine>
struct WindowAttention {
  static constexpr int kTokens = kWindow * kWindow, kWarps = ceil_div(kTokens, 16);
  static constexpr bool kTensorCores =
      sizeof(T) == 2 && kHeadDim % 16 == 0 && kWindow <= 16 && kWarps * kHeadDim <= 448;
  using Warp = WarpAttention<T, kWindow>;
  static constexpr bool kCanChunk = kWindow == 12 && kHeadDim <= 32;
  using StagedBias = Vec<__half, 4>[Warp::kKeyTiles][32 * kWarps];
  using Buffer = T[3][16 * kWarps][kHeadDim + 8];  // the padding keeps ldmatrix clear of bank conflicts
  static constexpr int kSimtThreads = 64, kSimtBlocks = ceil_div(kTokens, kSimtThreads);
  static constexpr int kPaddedDim = round_up(kHeadDim, 4);
  static constexpr int kStagedKeys = std::min(round_up(kTokens, 4), std::clamp(2048 / kPaddedDim / 4 * 4, 4, 64));
  static constexpr int kUnrolled = kHeadDim <= 96 ? 4 * kPaddedDim : 1;  // a longer head does not fit the registers
  using Staged = float[2][kStagedKeys][kPaddedDim];

  const T *qkv, *padding;  // the row of a token outside the map
  const float* bias;       // as WarpAttention::load_bias describes
  T* out;
  Windows windows;
  int heads;
  float scale;

  __device__ int64_t row_of(const Windows::Place& place, int window, int token) const {
    return kMapOrder ? windows.row<kWindow>(place, token) : int64_t(window) * kTokens + token;
  }
  __device__ const T* source(int64_t row, int head) const {
    return (row < 0 ? padding : qkv + row * 3 * heads * kHeadDim) + head * kHeadDim;
  }

  template <bool kChunked>
  __device__ void on_tensor_cores() const {
    constexpr int kChunks = kHeadDim / 8, kKeyTiles = Warp::kKeyTiles, kChunkTiles = kChunked ? 6 : kKeyTiles;
    extern __shared__ __align__(1024) uint8_t memory[];
    Buffer* buffers = reinterpret_cast<Buffer*>(memory);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int head = blockIdx.x % heads, stride = gridDim.x / heads, channels = heads * kHeadDim;
    const Warp attention(warp, windows);
    StagedBias& staged_bias = *reinterpret_cast<StagedBias*>(buffers + 2);
    alignas(16) typename Warp::Scores position;
    Warp::load_bias(position, bias, head, warp);
#pragma unroll
    for (int j = 0; j < kKeyTiles && kChunked; ++j) staged_bias[j][threadIdx.x] = convert<__half>(load<4>(position[j]));

    // Each warp moves its own 16 tokens, in 16-byte chunks. A lane works out the row of one, and passes it on.
    const auto each_chunk = [&](int64_t row, auto body) {
#pragma unroll
      for (int i = 0; i < kChunks / 2; ++i) {
        const int token = (lane + 32 * i) / kChunks;
        body(warp * 16 + token, __shfl_sync(~0u, row, token), (lane + 32 * i) % kChunks * 8);
      }
    };
    const auto own_row = [&](int window) {
      const int token = warp * 16 + lane % 16;
      return token < kTokens ? row_of(windows.place(window), window, token) : -1;
    };
    const auto fetch = [&](int64_t own, Buffer& to) {
      each_chunk(own, [&](int token, int64_t row, int column) {
        if (kTokens % 16 && token >= kTokens) return;
#pragma unroll
        for (int part = 0; part < 3; ++part)
          copy_async(&to[part][token][column], source(row, head) + column + part * channels);
      });
    };
    int64_t next = own_row(blockIdx.x / heads);
    each_chunk(next, [&](int token, int64_t, int column) {
      if (kTokens % 16 == 0 || token < kTokens) return;
      for (int i = 0; i < 6; ++i) store(&buffers[i / 3][i % 3][token][column], Vec<T, 8>{});
    });
    wait_for_inputs();
    fetch(next, buffers[0]);

    for (int window = blockIdx.x / heads, turn = 0; window < windows.count; window += stride, turn ^= 1) {
      const int64_t own = next;
      wait_for_copies();
      if constexpr (kCosine) {  // a lane normalises the query or the key of one of its warp's tokens
        __syncwarp();
        T* row = buffers[turn][lane / 16][warp * 16 + lane % 16];
        const float length = lane < 16 ? Warp::head_scale(bias, heads, head) : 1.f;
        const float factor = length * inverse_norm<T, kHeadDim>([&](int channel) { return row + channel; });
#pragma unroll
        for (int channel = 0; channel < kHeadDim; channel += 8) {
          auto values = load_floats<8>(row + channel);
          for (float& value : values.at) value *= factor;
          store(row + channel, convert<T>(values));
        }
      }
      __syncthreads();
      if (window + stride < windows.count) fetch(next = own_row(window + stride), buffers[turn ^ 1]);
      auto &q = buffers[turn][0], &k = buffers[turn][1], &v = buffers[turn][2];
      const auto place = windows.place(window);

      typename Warp::Running running;
      float acc[kHeadDim / 8][4] = {};
#pragma unroll
      for (int first = 0; first < kKeyTiles; first += kChunkTiles) {
        alignas(16) float scores[kChunkTiles][4];
#pragma unroll
        for (int j = 0; j < kChunkTiles; ++j)
          store(scores[j], kChunked ? convert<float>(staged_bias[first + j][threadIdx.x]) : load<4>(position[j]));
#pragma unroll
        for (int d = 0; d < kHeadDim; d += 16) {
          uint32_t queries[4], keys[4];
          ldmatrix(queries, &q[warp * 16 + lane % 16][d + lane / 16 * 8]);
#pragma unroll
          for (int j = 0; j < kChunkTiles; j += 2) {
            ldmatrix(keys, &k[8 * (first + j) + lane / 16 * 8 + lane % 8][d + lane / 8 % 2 * 8]);
            mma<T>(scores[j], queries, keys[0], keys[1]);
            if (j + 1 < kChunkTiles) mma<T>(scores[j + 1], queries, keys[2], keys[3]);
          }
        }
        uint32_t weights[ceil_div(kChunkTiles, 2)][4];
        attention.softmax(scores, weights, running, first, place, scale);
#pragma unroll
        for (int i = 0; i < kHeadDim / 2 && first > 0; ++i) acc[i / 4][i % 4] *= running.shrink[i % 4 / 2];
#pragma unroll
        for (int d = 0; d < kHeadDim; d += 16) {
#pragma unroll
          for (int j = 0; j < ceil_div(kChunkTiles, 2); ++j) {
            uint32_t values[4];
            ldmatrix<true>(values, &v[8 * first + 16 * j + lane % 16][d + lane / 16 * 8]);
            mma<T>(acc[d / 8], weights[j], values[0], values[1]);
            mma<T>(acc[d / 8 + 1], weights[j], values[2], values[3]);
          }
        }
      }
      const float2 inverse = running.inverse();
      __syncwarp();  // the results take the place of the warp's queries
#pragma unroll
      for (int i = 0; i < kHeadDim / 4; ++i) {
        const float* pair = &acc[i / 2][i % 2 * 2];
        const float factor = i % 2 ? inverse.y : inverse.x;
        reinterpret_cast<uint32_t&>(q[warp * 16 + i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2]) =
            pack<T>(pair[0] * factor, pair[1] * factor);
      }
      __syncwarp();
      each_chunk(own, [&](int token, int64_t row, int column) {
        if (row >= 0) store(out + row * channels + head * kHeadDim + column, load<8>(&q[token][column]));
      });
    }
  }

  // Reads the channels of a head from `d` on. Those past its last are zeros.
  __device__ Vec<float, 4> four_floats(const T* from, int d) const {
    if (kHeadDim % 4 == 0 && (uintptr_t(qkv) | uintptr_t(padding)) % (4 * sizeof(T)) == 0)
      return load_floats<4>(from + d);
    Vec<float, 4> values;
#pragma unroll
    for (int e = 0; e < 4; ++e) values[e] = d + e < kHeadDim ? float(from[d + e]) : 0.f;
    return values;
  }

  // Puts the keys and the values from `first` on into shared memory, as floats. Tokens past the last become zeros.
  __device__ void stage(Staged& to, const Windows::Place& place, int window, int head, int first) const {
    constexpr int kPieces = kPaddedDim / 4;
#pragma unroll 4
    for (int i = threadIdx.x; i < kStagedKeys * 2 * kPieces; i += kSimtThreads) {
      const int token = i / (2 * kPieces), part = i / kPieces % 2, d = i % kPieces * 4;
      const T* from =
          source(row_of(place, window, min(first + token, kTokens - 1)), head) + (1 + part) * heads * kHeadDim;
      const auto values = four_floats(from, d);
      store(&to[part][token][d], first + token < kTokens ? values : Vec<float, 4>{});
    }
  }

  // Returns the factor for a row of q or k, in the product of the two.
  __device__ static float factor_of(const float (&row)[kPaddedDim]) {
    return kCosine ? inverse_norm<float, kPaddedDim>([&](int d) { return row + d; }) : 1.f;
  }

  __device__ void on_cuda_cores() const {
    __shared__ __align__(16) Staged staged;
    __shared__ float key_factors[kStagedKeys];
    const int item = blockIdx.x / kSimtBlocks, head = item % heads, window = item / heads;
    const int own = blockIdx.x % kSimtBlocks * kSimtThreads + threadIdx.x, query = min(own, kTokens - 1);
    const auto place = windows.place(window);
    const int64_t row = row_of(place, window, query);
    const int seam = kWindow - windows.shift;
    wait_for_inputs();
    alignas(16) float q[kPaddedDim], acc[kPaddedDim] = {};
#pragma unroll kUnrolled
    for (int d = 0; d < kPaddedDim; d += 4) store(q + d, four_floats(source(row, head), d));
    const float factor = kCosine ? factor_of(q) * Warp::head_scale(bias, heads, head) : 1.f;
    float top = -INFINITY, sum = 0;
    for (int first = 0; first < kTokens; first += kStagedKeys) {
      __syncthreads();
      stage(staged, place, window, head, first);
      __syncthreads();
      if constexpr (kCosine) {
        if (threadIdx.x < kStagedKeys) key_factors[threadIdx.x] = factor_of(staged[0][threadIdx.x]);
        __syncthreads();
      }
#pragma unroll 1
      for (int at = 0; at < min(kStagedKeys, kTokens - first); at += 4) {  // an online softmax, four keys at a time
        float scores[4] = {}, highest = top;
#pragma unroll kUnrolled
        for (int i = 0; i < 4 * kPaddedDim; ++i) scores[i % 4] += q[i / 4] * staged[0][at + i % 4][i / 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int key = first + at + i;
          const bool apart = (place.wraps_y && (key >= seam * kWindow) != (query >= seam * kWindow)) ||
                             (place.wraps_x && (key % kWindow >= seam) != (query % kWindow >= seam));
          if (kCosine) scores[i] *= factor * key_factors[at + i];
          scores[i] = (scores[i] + bias[Warp::bias_index(head, query, key)]) * scale + (apart ? kMasked : 0.f);
          highest = fmaxf(highest, scores[i]);
        }
        const float origin = highest == -INFINITY ? 0.f : highest, shrink = __expf(top - origin);
        top = highest, sum *= shrink;
        for (float& score : scores) sum += score = __expf(score - origin);
#pragma unroll kUnrolled
        for (int d = 0; d < kPaddedDim; ++d) {
          acc[d] *= shrink;
#pragma unroll
          for (int i = 0; i < 4; ++i) acc[d] += scores[i] * staged[1][at + i][d];
        }
      }
    }
    if (own >= kTokens || row < 0) return;
    T* to = out + (row * heads + head) * kHeadDim;
    const float inverse = 1.f / sum;
    const bool wide = kHeadDim % 4 == 0 && uintptr_t(out) % (4 * sizeof(T)) == 0;
#pragma unroll kUnrolled
    for (int d = 0; d < kPaddedDim; d += 4) {
      const auto values =
          convert<T>(Vec<float, 4>{acc[d] * inverse, acc[d + 1] * inverse, acc[d + 2] * inverse, acc[d + 3] * inverse});
      if (wide) store_global(to + d, values);
#pragma unroll
      for (int e = 0; e < 4 && d + e < kHeadDim && !wide; ++e) to[d + e] = values[e];
    }
  }

  template <bool kChunked>
  void run_on_tensor_cores(size_t shared, cudaStream_t stream) const {
    const auto kernel = window_attention_kernel<WindowAttention, kChunked>;
    const int64_t room = resident_blocks(kernel, 32 * kWarps, shared) / heads;
    const int64_t each = ceil_div(windows.count, std::max<int64_t>(room, 1));
    const Grid grid{ceil_div(windows.count, each) * heads, 32 * kWarps, shared};
    enqueue(kernel, grid.spread(/*spare=*/true), stream, *this);
  }

  void run(bool simt, cudaStream_t stream) const {
    if constexpr (kTensorCores) {
      constexpr size_t kPlain = 2 * sizeof(Buffer), kWithBias = kPlain + sizeof(StagedBias);
      const size_t most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
      if (!simt && kPlain <= most && aligned(16, qkv, padding, out)) {
        const bool chunked = kCanChunk && 2 * kWithBias < most && int64_t(windows.count) * heads > sm_count();
        return chunked ? run_on_tensor_cores<kCanChunk>(kWithBias, stream) : run_on_tensor_cores<false>(kPlain, stream);
      }
    }
    enqueue(simt_window_kernel<WindowAttention>, {int64_t(windows.count) * heads * kSimtBlocks, kSimtThreads}, stream,
            *this);
  }
};

}  // namespace pipeline
