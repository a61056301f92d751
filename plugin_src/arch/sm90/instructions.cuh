// Hopper's TMA, wgmma and barriers, over CUTLASS's primitives, and the quantising epilogue that its kernels share.
//
// A tile in shared memory is K-major, with rows of 32, 64 or 128 bytes in the swizzle of that width.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>

#include "arch/sm80/mma.cuh"
#include "arch/sm90/tensor_maps.cuh"

namespace pipeline {

using Barrier = cutlass::arch::ClusterTransactionBarrier;
constexpr int kHopperShared = 227 << 10;

inline bool on_hopper() { return compute_major() == 9; }

__device__ inline void tma_load(const CUtensorMap& map, Barrier& done, void* to, int column, int row, int matrix = 0) {
  cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(&done),
                               uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), to, column, row, matrix);
}

__device__ inline void tma_store(const CUtensorMap& map, const void* from, int column, int row, int matrix = 0) {
  cute::SM90_TMA_STORE_3D::copy(&map, from, column, row, matrix);
}

// Returns the widest swizzle that divides a row of `bytes`.
__host__ __device__ constexpr int swizzle_width(int bytes) {
  return bytes % 128 == 0 ? 128 : bytes % 64 == 0 ? 64 : 32;
}

// Returns where a byte of a row lies in a tile that is stored as boxes of kRows rows by kWidth bytes, one after
// another.
template <int kWidth, int kRows>
__device__ int swizzled(int row, int byte) {
  const int flip = (row * kWidth >> 7) % (kWidth / 16) << 4;
  return byte / kWidth * (kRows * kWidth) + row * kWidth + (byte % kWidth ^ flip);
}

// Returns a tile's wgmma descriptor. Adding n to it moves it 16 n bytes on.
template <int kWidth = 128>
__device__ uint64_t tile_descriptor(const void* tile) {
  constexpr uint64_t layout = kWidth == 128 ? 1 : kWidth == 64 ? 2 : 3;
  return (shared_address(tile) & 0x3FFFF) >> 4 | uint64_t(1) << 16 | uint64_t(kWidth / 2) << 32 | layout << 62;
}

// Returns the descriptor of a tile that wgmma reads transposed: each of its kRows rows is one index of K, and its boxes
// follow one another along N. Adding kWidth to it moves it 16 rows on.
template <int kWidth, int kRows>
__device__ uint64_t transposed_descriptor(const void* tile) {
  return tile_descriptor<kWidth>(tile) + (uint64_t(kRows * kWidth / 16 - 1) << 16);
}

template <class T>
using CutlassType =
    std::conditional_t<std::is_same_v<T, __half>, cutlass::half_t,
                       std::conditional_t<std::is_same_v<T, __nv_bfloat16>, cutlass::bfloat16_t,
                                          std::conditional_t<std::is_same_v<T, Fp8>, cutlass::float_e4m3_t, T>>>;

// d (64 x N) = a * b^T, plus d if `accumulate`, over 32 bytes of K. A warp holds 16 rows of d as N / 8 fragments.
template <class T, int N>
struct Wgmma {
  static constexpr bool kIntegers = std::is_same_v<T, int8_t>;
  using Accumulator = std::conditional_t<kIntegers, uint32_t, float>;
  using Element = CutlassType<T>;
  using Shape = cute::Shape<cute::_64, cute::Int<N>, cute::Int<32 / sizeof(T)>>;

  __device__ static void run(Accumulator (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
    using Op = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, std::conditional_t<kIntegers, int, float>,
                                                         Shape>());
    call<Op>(std::make_index_sequence<N / 2>{}, d, accumulate, a, b);
  }
  template <bool kTransposedB = false>
  __device__ static void run(Accumulator (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    using cute::SM90::GMMA::Major;
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, std::conditional_t<kIntegers, int, float>,
                                                         Shape, Major::K, kTransposedB ? Major::MN : Major::K>());
    call<Op>(std::make_index_sequence<N / 2>{}, d, accumulate, a[0], a[1], a[2], a[3], b);
  }

 private:
  template <class Op, size_t... I, class... Operands>
  __device__ static void call(std::index_sequence<I...>, Accumulator (&d)[N / 2], bool accumulate,
                              const Operands&... operands) {
    Op::fma(operands..., d[I]..., accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }
};

__device__ inline float as_float(float acc) { return acc; }
__device__ inline float as_float(uint32_t acc) { return int(acc); }

// GELU of two values that are about to be quantised, so its tanh form in half precision is more than enough.
// Values beyond fp16's range saturate, so that a negative one gives 0. HalfScale reports a positive one.
__device__ inline __half2 coarse_gelu(float low, float high) {
  __half2 x;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(reinterpret_cast<uint32_t&>(x)) : "f"(high), "f"(low));
  const __half2 half = __hmul2(x, __float2half2_rn(0.5f));
  __half2 t = __hmul2(x, __hfma2(__hmul2(x, x), __float2half2_rn(0.0347f), __float2half2_rn(0.8002f)));
  asm("tanh.approx.f16x2 %0, %0;" : "+r"(reinterpret_cast<uint32_t&>(t)));
  return __hfma2(half, t, half);
}

// RowScale for a row of fp16 pairs that four lanes hold, at half the cost. A row that reaches fp16's largest value has
// overflowed, and its scale is infinite.
template <class Q>
struct HalfScale {
  static constexpr bool kIntegers = std::is_same_v<Q, int8_t>;
  __half2 top = __float2half2_rn(0.007f), inverse;  // any less, and the inverse would overflow

  __device__ void add(__half2 pair) { top = __hmax2_nan(top, __habs2(pair)); }
  __device__ float finish() {
    add(__shfl_xor_sync(~0u, top, 1)), add(__shfl_xor_sync(~0u, top, 2)), add(__lowhigh2highlow(top));
    inverse = __float2half2_rn(__fdividef(kIntegers ? 127.f : 448.f, __low2float(top)));
    return __low2float(top) >= 65504.f ? INFINITY : __fdividef(1.f, __low2float(inverse));
  }
  __device__ uint32_t quantize(__half2 first, __half2 second) const {
    const auto bits = [&](__half2 pair) -> uint32_t {
      pair = kIntegers ? __hfma2(pair, inverse, __float2half2_rn(1536.f)) : __hmul2(pair, inverse);  // as with kRounder
      return kIntegers ? reinterpret_cast<uint32_t&>(pair)
                       : __nv_cvt_halfraw2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    };
    return __byte_perm(bits(first), bits(second), kIntegers ? 0x6420 : 0x5410);
  }
};

// Keeps the compiler from moving uses of registers across a wait for the wgmmas that write them.
template <class Register, int N>
__device__ void fence_registers(Register (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_array_v<Register>) {
      fence_registers(registers[i]);
    } else {
      cute::warpgroup_fence_operand(registers[i]);
    }
  }
}

__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Returns the warpgroup's index, in a form that the compiler knows to be uniform.
__device__ inline int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// The stage and phase of a pipeline with a ring of kStages buffers.
template <int kStages>
struct Ring {
  int stage = 0, phase = 0;

  __device__ void next() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
  __device__ void skip(int steps) {
    phase ^= (stage + steps) / kStages & 1;
    stage = (stage + steps) % kStages;
  }
};

}  // namespace pipeline
