// softmax(q k^T * scale + position bias + shift mask) v in each window. Inputs: qkv [rows, 3 * heads * kHeadDim], and
// the bias that WarpAttention::load_bias describes. Rows are in window order or, with kMapOrder, in the feature map's,
// so that the shift, the partition and their inverses cost nothing.
//
// Tensor cores: a block keeps one head's bias in registers and walks over windows, a warp for each 16 queries, while
// the next window streams into shared memory. Bound by memory. Other cases take a plain kernel, a warp for each query.
#include "common/attention.cuh"

constexpr int kTokens = kWindow * kWindow, kWarps = ceil_div(kTokens, 16);
constexpr bool kTensorCores = sizeof(T) == 2 && kHeadDim % 16 == 0 && kWindow <= 16 && kWarps * kHeadDim <= 448;

__device__ int64_t row_of(const Windows& windows, const Windows::Place& place, int window, int token) {
  if constexpr (!kMapOrder) return int64_t(window) * kTokens + token;
  return place.first_row + windows.grid.token(place.down, place.along, token / kWindow, token % kWindow);
}

constexpr int kPitch = kHeadDim + 8;  // keeps ldmatrix clear of bank conflicts
using Buffer = T[3][16 * kWarps][kPitch];

template <class E>
__global__ void __launch_bounds__(32 * kWarps)
    tensor_core_kernel(const E* qkv, const float* bias, E* out, const __grid_constant__ Windows windows, int heads,
                       float scale) {
  using Attention = WarpAttention<E, kWindow>;
  constexpr int kChunks = kHeadDim / 8, kEach = kChunks / 2, kKeyTiles = Attention::kKeyTiles;
  extern __shared__ __align__(16) uint8_t memory[];
  Buffer* buffers = reinterpret_cast<Buffer*>(memory);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int head = blockIdx.x % heads, stride = gridDim.x / heads, channels = heads * kHeadDim;
  const Attention attention(warp, windows.shift);
  typename Attention::Scores position;
  Attention::load_bias(position, bias, head, warp);

  // Each warp moves its own 16 tokens, in 16-byte chunks.
  const auto each_chunk = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) body(warp * 16 + (lane + 32 * i) / kChunks, (lane + 32 * i) % kChunks * 8);
  };
  const auto fetch = [&](int window, Buffer& to) {
    const auto place = windows.place(window);
    each_chunk([&](int token, int column) {
      if (token >= kTokens) return;
      const E* from = qkv + row_of(windows, place, window, token) * 3 * channels + head * kHeadDim + column;
#pragma unroll
      for (int part = 0; part < 3; ++part) copy_async(&to[part][token][column], from + part * channels);
    });
  };
  each_chunk([&](int token, int column) {
    if (token < kTokens) return;
    for (int i = 0; i < 6; ++i) store(&buffers[i / 3][i % 3][token][column], Vec<E, 8>{});
  });
  wait_for_inputs();
  fetch(blockIdx.x / heads, buffers[0]);

  for (int window = blockIdx.x / heads, turn = 0; window < windows.count; window += stride, turn ^= 1) {
    wait_for_copies();
    __syncthreads();
    if (window + stride < windows.count) fetch(window + stride, buffers[turn ^ 1]);
    auto &q = buffers[turn][0], &k = buffers[turn][1], &v = buffers[turn][2];
    const auto place = windows.place(window);

    typename Attention::Scores scores;
    memcpy(scores, position, sizeof scores);
#pragma unroll
    for (int d = 0; d < kHeadDim; d += 16) {
      uint32_t queries[4], keys[4];
      load_matrices(queries, &q[warp * 16 + lane % 16][d + lane / 16 * 8]);
#pragma unroll
      for (int j = 0; j < kKeyTiles; j += 2) {
        load_matrices(keys, &k[8 * j + lane / 16 * 8 + lane % 8][d + lane / 8 % 2 * 8]);
        mma<E>(scores[j], queries, keys[0], keys[1]);
        if (j + 1 < kKeyTiles) mma<E>(scores[j + 1], queries, keys[2], keys[3]);
      }
    }
    uint32_t weights[kWarps][4];
    const float2 inverse = attention.softmax(scores, weights, place, scale);

    __syncwarp();  // the results take the place of the warp's queries
#pragma unroll
    for (int d = 0; d < kHeadDim; d += 16) {
      float sums[2][4] = {};
#pragma unroll
      for (int j = 0; j < kWarps; ++j) {
        uint32_t values[4];
        load_matrices<true>(values, &v[16 * j + lane % 16][d + lane / 16 * 8]);
        mma<E>(sums[0], weights[j], values[0], values[1]);
        mma<E>(sums[1], weights[j], values[2], values[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &sums[i / 2][i % 2 * 2];
        const float factor = i % 2 ? inverse.y : inverse.x;
        reinterpret_cast<uint32_t&>(q[warp * 16 + i % 2 * 8 + lane / 4][d + i / 2 * 8 + lane % 4 * 2]) =
            pack<E>(pair[0] * factor, pair[1] * factor);
      }
    }
    __syncwarp();
    each_chunk([&](int token, int column) {
      if (token >= kTokens) return;
      store(out + row_of(windows, place, window, token) * channels + head * kHeadDim + column,
            load<8>(&q[token][column]));
    });
  }
}

__global__ void __launch_bounds__(128) plain_kernel(const T* qkv, const float* bias, T* out,
                                                    const __grid_constant__ Windows windows, int heads, float scale) {
  constexpr int kKeysEach = ceil_div(kTokens, 32), kColumns = round_up(kTokens, 8);
  const int lane = threadIdx.x % 32, channels = heads * kHeadDim, seam = kWindow - windows.shift;
  const int64_t item = blockIdx.x * int64_t(4) + threadIdx.x / 32;
  const int query = item % kTokens, head = item / kTokens % heads, window = item / kTokens / heads;
  wait_for_inputs();
  if (window >= windows.count) return;
  const auto place = windows.place(window);
  const auto at = [&](int token, int part) {
    return qkv + (row_of(windows, place, window, token) * 3 + part) * channels + head * kHeadDim;
  };
  __shared__ float all_weights[4][kTokens];
  float* weights = all_weights[threadIdx.x / 32];
  float top = -INFINITY, sum = 0;
  for (int i = 0, key = lane; i < kKeysEach && key < kTokens; ++i, key += 32) {
    const T *q = at(query, 0), *k = at(key, 1);
    float score = 0;
    for (int d = 0; d < kHeadDim; ++d) score += float(q[d]) * float(k[d]);
    const bool apart = (place.wraps_y && (key / kWindow >= seam) != (query / kWindow >= seam)) ||
                       (place.wraps_x && (key % kWindow >= seam) != (query % kWindow >= seam));
    weights[key] =
        (score + bias[(head * 16 * kWarps + query) * int64_t(kColumns) + key]) * scale + (apart ? kMasked : 0.f);
    top = fmaxf(top, weights[key]);
  }
  top = lanes_max<32>(top);
  for (int key = lane; key < kTokens; key += 32) sum += weights[key] = expf(weights[key] - top);
  sum = lanes_sum<32>(sum);
  __syncwarp();
  for (int d = lane; d < kHeadDim; d += 32) {
    float result = 0;
    for (int key = 0; key < kTokens; ++key) result += weights[key] * float(at(key, 2)[d]);
    out[row_of(windows, place, window, query) * channels + head * kHeadDim + d] = T(result / sum);
  }
}

int tactics(const Call&) { return kTensorCores ? 2 : 1; }

template <class E = T>
void run(const Call& call) {
  const Attrs& a = call.attrs;
  const Tensor &qkv = call.inputs[0], &out = call.outputs[0];
  const Windows windows(qkv.rows(), a.height, a.width, kWindow, a.shift_size);
  const auto start = [&](auto kernel, Grid grid) {
    enqueue(kernel, grid, call.stream, qkv.as<T>(), call.inputs[1].as<float>(), out.as<T>(), windows, a.heads, a.scale);
  };
  if constexpr (kTensorCores) {
    if (call.tactic != 1 && aligned(16, qkv.data, out.data)) {
      const int64_t room = resident_blocks(tensor_core_kernel<E>, 32 * kWarps, 2 * sizeof(Buffer)) / a.heads;
      const int64_t each = ceil_div(windows.count, std::max<int64_t>(room, 1));
      return start(tensor_core_kernel<E>, {ceil_div(windows.count, each) * a.heads, 32 * kWarps, 2 * sizeof(Buffer)});
    }
  }
  start(plain_kernel, {ceil_div(qkv.rows() * a.heads, 4), 128});
}

void launch(const Call& call) { run(call); }
