// The skeleton of the Hopper kernels that fuse half a transformer block: sm90_mlp.cuh and attention/sm90.cuh.
//
// Each warpgroup holds 64 rows in registers, as the A operand of every GEMM. The weights, packed at build time in the
// order of use, stream from L2 through a ring in shared memory that all the block's warpgroups read.
//
// Inside every 32 columns the weights are permuted so that a thread's accumulators are 8 neighbouring columns of its
// two rows. Rows then come and go in 16-byte accesses, and one GEMM's results are the next one's operand with no
// shuffle. pipeline/ops/panels.py does the packing.
#pragma once

#include "arch/sm90/instructions.cuh"

namespace pipeline::fused {

// A panel holds this much of K for each of a GEMM's N rows.
__host__ __device__ constexpr int panel_depth(int bytes) {
  return bytes % 192 == 0 ? 192 : bytes % 128 == 0 ? 128 : bytes;
}

// Calls `each` with the size of every panel of a GEMM.
template <class E, int N, int K, class Each>
__device__ void panels_of(Each each) {
  constexpr int kDepth = panel_depth(K * sizeof(E));
#pragma unroll 1
  for (int done = 0; done < K * sizeof(E); done += kDepth) each(N * kDepth);
}

// A thread's share of 64 rows by K columns: for each 32 columns, 8 of its upper row and 8 of its lower.
template <class T, int K>
using Rows = Vec<T, 8>[K / 32][2];

__device__ inline int own_columns() { return threadIdx.x % 4 * 8; }

template <class T>
__device__ uint32_t pair_bits(const Vec<T, 8>& values, int pair) {
  return reinterpret_cast<const uint32_t&>(values[2 * pair]);
}

// An operand holds rows as A fragments. In 8 bits they are quantised, each with its own scale.
template <class E, int K>
struct Operand {
  uint32_t steps[K * sizeof(E) / 32][4];
  float scale[2] = {1, 1};

  template <class T>
  __device__ explicit Operand(const Rows<T, K>& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (sizeof(E) == 1) {
        const auto pair = [&](int i) { return reinterpret_cast<const __half2&>(rows[i / 4][half][i % 4 * 2]); };
        HalfScale<E> row;
#pragma unroll
        for (int i = 0; i < K / 8; ++i) row.add(pair(i));
        scale[half] = row.finish();
#pragma unroll
        for (int i = 0; i < K / 16; ++i) steps[i / 2][i % 2 * 2 + half] = row.quantize(pair(2 * i), pair(2 * i + 1));
      } else {
#pragma unroll
        for (int i = 0; i < K / 8; ++i) steps[i / 2][i % 2 * 2 + half] = pair_bits(rows[i / 4][half], i % 4);
      }
    }
  }
};

// Where a thread's 8 neighbouring columns lie among a GEMM's accumulators.
__device__ constexpr int accumulator_index(int group, int half, int column) {
  return 16 * group + column / 2 * 4 + 2 * half + column % 2;
}

// A layer's float32 bias and, in 8 bits, the scales of its output channels, which follow it.
template <class E, int N>
struct Layer {
  static constexpr int kFloats = sizeof(E) == 1 ? 2 * N : N;
  const float* vectors;

  // Calls `use(half, values)` with the finished results for 32 columns, from `column`, that are `group` in `acc`.
  template <class Accumulator, int kCount, class Use>
  __device__ void epilogue(const Accumulator (&acc)[kCount], int group, int column, const float (&row_scale)[2],
                           Use use) const {
    const auto bias = load<8>(vectors + column + own_columns());
    Vec<float, 8> scales;
    if constexpr (sizeof(E) == 1) scales = load<8>(vectors + N + column + own_columns());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vec<float, 8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = as_float(acc[accumulator_index(group, half, i)]);
        values[i] = sizeof(E) == 1 ? fmaf(value * scales[i], row_scale[half], bias[i]) : value + bias[i];
      }
      use(half, values);
    }
  }
};

// A thread's two rows of x and of the result. A row with a negative index is not written.
struct RowPair {
  int64_t index[2];

  template <int kChannels, class T>
  __device__ T* at(T* base, int half, int column) const {
    return base + max(index[half], int64_t(0)) * kChannels + column + own_columns();
  }
  template <int kChannels, int K, class T>
  __device__ void read(Rows<T, K>& to, const T* x, int column = 0) const {
#pragma unroll
    for (int i = 0; i < K / 16; ++i) {
      reinterpret_cast<uint4&>(to[i / 2][i % 2]) =
          __ldcg(reinterpret_cast<const uint4*>(at<kChannels>(x, i % 2, column + i / 2 * 32)));
    }
  }
  // Returns the values with their residual.
  template <int kChannels, bool kResidual, class T>
  __device__ Vec<float, 8> write(T* out, int half, int column, Vec<float, 8> values, const Vec<T, 8>& residual) const {
#pragma unroll
    for (int i = 0; i < 8 && kResidual; ++i) values[i] += float(residual[i]);
    if (index[half] >= 0) store_global(at<kChannels>(out, half, column), convert<T>(values));
    return values;
  }
};

// Replaces the rows by their LayerNorm. `vectors` are its weight and bias.
template <int kChannels, class T>
__device__ void normalize(Rows<T, kChannels>& values, const float* vectors, float epsilon) {
  float factor[2], offset[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // The statistics take one pass. Values are shifted by the row's first, so that a large mean does not cancel the
    // variance, and halved, so that the difference cannot overflow.
    const T pivot = __shfl_sync(~0u, values[0][half][0], 0, 4) * T(-0.5f);
    float sum[2] = {}, squares[2] = {};
#pragma unroll
    for (int i = 0; i < kChannels / 8; ++i) {
      const auto pair = __hfma2(reinterpret_cast<Pair<T>&>(values[i / 4][half][i % 4 * 2]), Pair<T>{T(0.5f), T(0.5f)},
                                Pair<T>{pivot, pivot});
      const float low = __low2float(pair), high = __high2float(pair);
      sum[0] += low, sum[1] += high, squares[0] += low * low, squares[1] += high * high;
    }
    const float mean = lanes_sum<4>(sum[0] + sum[1]) * (2.f / kChannels);
    factor[half] = rsqrtf(fmaxf(lanes_sum<4>(squares[0] + squares[1]) * (4.f / kChannels) - mean * mean, 0) + epsilon);
    offset[half] = (2 * float(pivot) - mean) * factor[half];
  }
#pragma unroll
  for (int group = 0; group < kChannels / 32; ++group) {
    const auto gain = load<8>(vectors + 32 * group + own_columns()),
               bias = load<8>(vectors + kChannels + 32 * group + own_columns());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto result = convert<float>(values[group][half]);
#pragma unroll
      for (int i = 0; i < 8; ++i) result[i] = fmaf(fmaf(result[i], factor[half], offset[half]), gain[i], bias[i]);
      values[group][half] = convert<T>(result);
    }
  }
}

// Returns the rows of x as an operand, after their LayerNorm if kNormalizes. With kZeros, a negative row gives zeros.
template <class E, int kChannels, bool kNormalizes, bool kZeros, class T>
__device__ Operand<E, kChannels> first_operand(const T* x, const RowPair& rows, const float* vectors, float epsilon) {
  Rows<T, kChannels> values;
  rows.read<kChannels, kChannels>(values, x);
  if constexpr (kNormalizes) normalize<kChannels>(values, vectors, epsilon);
#pragma unroll
  for (int i = 0; i < kChannels / 16; ++i) {
    if (kZeros && rows.index[i % 2] < 0) reinterpret_cast<uint4&>(values[i / 2][i % 2]) = {};
  }
  return Operand<E, kChannels>(values);
}

template <class Half>
struct Storage {
  using Own = typename Half::Own;
  static constexpr int kFixed = Half::kGroups * sizeof(Own) + 4 * Half::kFloats + 1024;
  static constexpr int kStages = std::min(8, (kHopperShared - kFixed) / Half::kPanelBytes);

  uint8_t panels[kStages][Half::kPanelBytes];
  Own own[Half::kGroups];
  alignas(16) float vectors[Half::kFloats];
  Barrier full[kStages], empty[kStages];
};

// A warpgroup's view of the stream of weights.
template <class Store>
struct Weights {
  Store& shared;
  int group;
  int sharers;  // how many warpgroups work on one item, and take its GEMMs in turn
  Ring<Store::kStages> ring;

  static constexpr int kJoin = 5, kTurn = 6;  // named barriers; each sharer has one for its turn
  __device__ void take_turn() const {
    if (sharers > 1) sync_threads(kTurn + group, 256);
  }
  __device__ void pass_turn(int panels) {
    if (sharers > 1) signal_threads(kTurn + (group + 1) % sharers, 256), ring.skip((sharers - 1) * panels);
  }
  __device__ void join() const {
    if (sharers > 1) sync_threads(kJoin, 128 * sharers);
  }
  __device__ void release(int stage) const {
    if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
  }
  __device__ void skip_panel() {
    shared.full[ring.stage].wait(ring.phase);
    release(ring.stage);
    ring.next();
  }
  // acc (+)= a * (the next panels)^T
  template <class E, int K, class Accumulator, int kCount>
  __device__ void multiply(Accumulator (&acc)[kCount], const Operand<E, K>& a, bool accumulate = false) {
    constexpr int N = 2 * kCount, kDepth = panel_depth(K * sizeof(E)), kWidth = swizzle_width(kDepth);
    int previous;
    take_turn();
#pragma unroll
    for (int panel = 0; panel < K * sizeof(E) / kDepth; ++panel, previous = ring.stage, ring.next()) {
      const uint64_t b = tile_descriptor<kWidth>(shared.panels[ring.stage]);
      shared.full[ring.stage].wait(ring.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int byte = 0; byte < kDepth; byte += 32) {
        Wgmma<E, N>::run(acc, a.steps[(panel * kDepth + byte) / 32],
                         b + (byte / kWidth * N * kWidth + byte % kWidth) / 16, panel || byte || accumulate);
      }
      cute::warpgroup_commit_batch();
      if (panel > 0) cute::warpgroup_wait<1>(), release(previous);
    }
    pass_turn(K * sizeof(E) / kDepth);
    cute::warpgroup_wait<0>();
    fence_registers(acc);
    release(previous);
  }
};

// What every half-block is given.
template <class T>
struct Arguments {
  const T *x, *residual;
  T* out;
  const uint8_t* stream;  // the panels, one after another
  const float* vectors;
  float epsilon;
  int items;  // of 64 rows
};

// With kShared there is a block for each item, and its warpgroups share the item.
template <class Half, bool kShared>
__global__ void __launch_bounds__(128 * (Half::kGroups + 1), 1) kernel(const __grid_constant__ Half half) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Store = Storage<Half>;
  constexpr int kGroups = Half::kGroups;
  extern __shared__ __align__(1024) uint8_t memory[];
  Store& shared = *reinterpret_cast<Store*>(memory);
  if (threadIdx.x < Store::kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kShared ? 4 : 4 * kGroups);
    cutlass::arch::fence_barrier_init();
  }
  for (int i = 4 * threadIdx.x; i < Half::kFloats; i += 4 * blockDim.x)
    store(shared.vectors + i, load<4>(half.vectors + i));
  __syncthreads();
  const int group = warpgroup_index() - 1, stride = kGroups * gridDim.x;
  if (group < 0) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (threadIdx.x > 0) return;
    Ring<Store::kStages> ring;
    for (int first = blockIdx.x; first < half.items; first += stride) {
      const uint8_t* from = half.stream;
      Half::panels([&](int bytes) {
        shared.empty[ring.stage].wait(ring.phase ^ 1);
        shared.full[ring.stage].arrive_and_expect_tx(bytes);
        cute::SM90_BULK_COPY_G2S::copy(from, reinterpret_cast<uint64_t*>(&shared.full[ring.stage]),
                                       shared.panels[ring.stage], bytes);
        from += bytes, ring.next();
      });
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kGroups == 2 ? 240 : kGroups == 3 ? 160 : 112>();
    Weights<Store> weights{shared, group, kShared ? kGroups : 1};
    const auto prepared = half.prepare();
    wait_for_inputs();
    if constexpr (kShared) {
      weights.ring.skip(group * Half::kPanelsEach);
      if (group == kGroups - 1) weights.pass_turn(0);
      half.run(blockIdx.x, weights, prepared);
      if (group == Half::kGemms % kGroups) weights.take_turn();
      return;
    }
    for (int first = blockIdx.x; first < half.items; first += stride) {
      const int item = first + group * gridDim.x;
      if (item >= half.items) {
        Half::panels([&](int) { weights.skip_panel(); });
        continue;
      }
      if (item + stride < half.items) {
        const RowPair next = half.rows(item + stride);
#pragma unroll
        for (int i = 0; i < ceil_div(Half::kChannels, 256) * 2; ++i) {
          const int column = min(i / 2 * 256 + 8 * own_columns(), Half::kChannels - 1) - own_columns();
          prefetch(next.at<Half::kChannels>(half.x, i % 2, column));
          if (half.residual && half.residual != half.x)
            prefetch(next.at<Half::kChannels>(half.residual, i % 2, column));
        }
      }
      half.run(item, weights, prepared);
    }
  }
#endif
}

template <class Half>
void launch(const Half& half, cudaStream_t stream) {
  static_assert(Storage<Half>::kStages >= 2 && sizeof(Storage<Half>) <= kHopperShared);
  const Grid grid{std::min(half.items, sm_count()), 128 * (Half::kGroups + 1), sizeof(Storage<Half>)};
  enqueue(half.items <= sm_count() ? kernel<Half, Half::kShares> : kernel<Half, false>, grid, stream, half);
}

// The thread's upper row among a warpgroup's 64. Its lower one is 8 further on.
__device__ inline int upper_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

}  // namespace pipeline::fused
