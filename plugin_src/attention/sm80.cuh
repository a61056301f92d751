// softmax(q k^T * scale + position bias + shift mask) v in each window, from qkv [rows, 3 * heads * kHeadDim]. Rows are
// in window order or, with kMapOrder, in the feature map's, so that the padding, the shift, the partition and their
// inverses cost nothing.
//
// On tensor cores, a block keeps one head's bias in registers and walks over windows, with a warp for each 16 queries,
// while the next window streams into shared memory. That kernel is bound by memory. Other cases take a SIMT kernel,
// with a warp for each query.
#pragma once

#include "attention/warp.cuh"

namespace pipeline {

template <class Attention, bool kTensorCores>
__global__ void __launch_bounds__(kTensorCores ? 32 * Attention::kWarps : 128)
    window_attention_kernel(const __grid_constant__ Attention attention) {
  if constexpr (kTensorCores) {
    attention.on_tensor_cores();
  } else {
    attention.on_cuda_cores();
  }
}

template <class T, int kWindow, int kHeadDim, bool kMapOrder>
struct WindowAttention {
  static constexpr int kTokens = kWindow * kWindow, kWarps = ceil_div(kTokens, 16);
  static constexpr bool kTensorCores =
      sizeof(T) == 2 && kHeadDim % 16 == 0 && kWindow <= 16 && kWarps * kHeadDim <= 448;
  using Warp = WarpAttention<T, kWindow>;
  using Buffer = T[3][16 * kWarps][kHeadDim + 8];  // the padding keeps ldmatrix clear of bank conflicts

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

  __device__ void on_tensor_cores() const {
    constexpr int kChunks = kHeadDim / 8, kKeyTiles = Warp::kKeyTiles;
    extern __shared__ __align__(1024) uint8_t memory[];
    Buffer* buffers = reinterpret_cast<Buffer*>(memory);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int head = blockIdx.x % heads, stride = gridDim.x / heads, channels = heads * kHeadDim;
    const Warp attention(warp, windows);
    typename Warp::Scores position;
    Warp::load_bias(position, bias, head, warp);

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
      __syncthreads();
      if (window + stride < windows.count) fetch(next = own_row(window + stride), buffers[turn ^ 1]);
      auto &q = buffers[turn][0], &k = buffers[turn][1], &v = buffers[turn][2];
      const auto place = windows.place(window);

      typename Warp::Scores scores;
      memcpy(scores, position, sizeof scores);
#pragma unroll
      for (int d = 0; d < kHeadDim; d += 16) {
        uint32_t queries[4], keys[4];
        ldmatrix(queries, &q[warp * 16 + lane % 16][d + lane / 16 * 8]);
#pragma unroll
        for (int j = 0; j < kKeyTiles; j += 2) {
          ldmatrix(keys, &k[8 * j + lane / 16 * 8 + lane % 8][d + lane / 8 % 2 * 8]);
          mma<T>(scores[j], queries, keys[0], keys[1]);
          if (j + 1 < kKeyTiles) mma<T>(scores[j + 1], queries, keys[2], keys[3]);
        }
      }
      uint32_t weights[kWarps][4];
      const float2 inverse = attention.softmax(scores, weights, place, scale);

      __syncwarp();  // the results take the place of the warp's queries
#pragma unroll
      for (int d = 0; d < kHeadDim; d += 16) {
        float acc[2][4] = {};
#pragma unroll
        for (int j = 0; j < kWarps; ++j) {
          uint32_t values[4];
          ldmatrix<true>(values, &v[16 * j + lane % 16][d + lane / 16 * 8]);
          mma<T>(acc[0], weights[j], values[0], values[1]);
          mma<T>(acc[1], weights[j], values[2], values[3]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = &acc[i / 2][i % 2 * 2];
          const float factor = i % 2 ? inverse.y : inverse.x;
          reinterpret_cast<uint32_t&>(q[warp * 16 + i % 2 * 8 + lane / 4][d + i / 2 * 8 + lane % 4 * 2]) =
              pack<T>(pair[0] * factor, pair[1] * factor);
        }
      }
      __syncwarp();
      each_chunk(own, [&](int token, int64_t row, int column) {
        if (row >= 0) store(out + row * channels + head * kHeadDim + column, load<8>(&q[token][column]));
      });
    }
  }

  __device__ void on_cuda_cores() const {
    __shared__ float all_weights[4][kTokens];
    float* weights = all_weights[threadIdx.x / 32];
    const int lane = threadIdx.x % 32, channels = heads * kHeadDim, seam = kWindow - windows.shift;
    const int64_t item = blockIdx.x * int64_t(4) + threadIdx.x / 32;
    const int query = item % kTokens, head = item / kTokens % heads, window = item / kTokens / heads;
    wait_for_inputs();
    if (window >= windows.count) return;
    const auto place = windows.place(window);
    const auto at = [&](int token, int part) { return source(row_of(place, window, token), head) + part * channels; };
    const int64_t row = row_of(place, window, query);
    if (row < 0) return;
    float top = -INFINITY, sum = 0;
    for (int key = lane; key < kTokens; key += 32) {
      const T *q = at(query, 0), *k = at(key, 1);
      float score = bias[Warp::bias_index(head, query, key)];
      for (int d = 0; d < kHeadDim; ++d) score += float(q[d]) * float(k[d]);
      const bool apart = (place.wraps_y && (key / kWindow >= seam) != (query / kWindow >= seam)) ||
                         (place.wraps_x && (key % kWindow >= seam) != (query % kWindow >= seam));
      top = fmaxf(top, weights[key] = score * scale + (apart ? kMasked : 0.f));
    }
    top = lanes_max<32>(top);
    for (int key = lane; key < kTokens; key += 32) sum += weights[key] = expf(weights[key] - top);
    sum = lanes_sum<32>(sum);
    __syncwarp();
    for (int d = lane; d < kHeadDim; d += 32) {
      float result = 0;
      for (int key = 0; key < kTokens; ++key) result += weights[key] * float(at(key, 2)[d]);
      out[row * channels + head * kHeadDim + d] = T(result / sum);
    }
  }

  void run(bool simt, cudaStream_t stream) const {
    if constexpr (kTensorCores) {
      const bool fits = 2 * sizeof(Buffer) <= size_t(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
      if (!simt && fits && aligned(16, qkv, padding, out)) {
        const auto kernel = window_attention_kernel<WindowAttention, true>;
        const int64_t room = resident_blocks(kernel, 32 * kWarps, 2 * sizeof(Buffer)) / heads;
        const int64_t each = ceil_div(windows.count, std::max<int64_t>(room, 1));
        const Grid grid{ceil_div(windows.count, each) * heads, 32 * kWarps, 2 * sizeof(Buffer)};
        return enqueue(kernel, grid.spread(/*spare=*/true), stream, *this);
      }
    }
    enqueue(window_attention_kernel<WindowAttention, false>,
            {ceil_div(int64_t(windows.count) * kTokens * heads, 4), 128}, stream, *this);
  }
};

}  // namespace pipeline
