// Device helpers shared by the built-in kernels, and the way they are launched.
#pragma once

#include "common/plugin.cuh"

namespace pipeline {

// From sm_90 on, a kernel started by `enqueue` may begin while the one before it still runs. So every thread calls
// this before it touches global memory other than weights.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

template <class Kernel>
void allow_shared(Kernel kernel, size_t bytes) {
  if (bytes > 32 << 10) check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

// How many blocks of `kernel` the device runs at once.
template <class Kernel>
int resident_blocks(Kernel kernel, int threads, size_t shared) {
  int per_sm;
  allow_shared(kernel, shared);
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, threads, shared));
  return std::max(per_sm, 1) * sm_count();
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared = 0;
};

template <class... Params, class... Args>
void enqueue(void (*kernel)(Params...), Grid grid, cudaStream_t stream, const Args&... args) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "the tensor needs more than 2^31 thread blocks");
  allow_shared(kernel, grid.shared);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), grid.shared, stream, &overlap, compute_major() >= 9};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

template <int N>
using Int = std::integral_constant<int, N>;

// Calls `body(Int<kWide>)` if `wide`, or else `body(Int<1>)`.
template <int kWide, class Body>
void with_width(bool wide, Body body) {
  wide ? body(Int<kWide>{}) : body(Int<1>{});
}

// N elements that move in one instruction, or in 16-byte pieces.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T at[N];
  __device__ T& operator[](int i) { return at[i]; }
  __device__ const T& operator[](int i) const { return at[i]; }
};

template <int N, class T>
__device__ Vec<T, N> load(const T* from) {
  return *reinterpret_cast<const Vec<T, N>*>(from);
}

template <class T, int N>
__device__ void store(T* to, const Vec<T, N>& values) {
  *reinterpret_cast<Vec<T, N>*>(to) = values;
}

// Two floats rounded to a 16-bit type, in one register.
template <class T>
__device__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class To, class From, int N>
__device__ Vec<To, N> convert(const Vec<From, N>& from) {
  Vec<To, N> to;
  if constexpr (std::is_same_v<To, From>) {
    to = from;
  } else if constexpr (sizeof(To) == 2 && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) reinterpret_cast<uint32_t&>(to[i]) = pack<To>(float(from[i]), float(from[i + 1]));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = To(float(from[i]));
  }
  return to;
}

template <int N, class T>
__device__ Vec<float, N> load_floats(const T* from) {
  return convert<float>(load<N>(from));
}

// Reductions over aligned groups of kLanes lanes. The whole warp takes part.
template <int kLanes>
__device__ float lanes_sum(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

template <int kLanes>
__device__ float lanes_max(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The erf form of GELU. For 16-bit results it is fitted with one hardware tanh; the fit is within 2.6e-5.
template <class T>
__device__ float gelu(float x) {
  if constexpr (sizeof(T) == 4) {
    return 0.5f * x * (1.f + erff(x * 0.70710678f));
  } else {
    const float square = fminf(x * x, 49.f), half = 0.5f * x;
    float t = x * fmaf(square, fmaf(square, -3.51516796e-4f, 3.7005646e-2f), 0.797507884f);
    asm("tanh.approx.f32 %0, %0;" : "+f"(t));
    return fmaf(half, t, half);
  }
}

// Division by a number fixed at launch, as a multiplication. Dividends are below 2^31 or 2^63.
template <class Index>
struct Divisor {
  Index value, magic;
  int shift = 0;

  Divisor(int64_t divisor = 1) : value(divisor) {
    require(divisor > 0 && (sizeof(Index) == 8 || divisor <= INT32_MAX), "a size is outside the kernel's range");
    while ((Index(1) << shift) < value) ++shift;
    magic = Index((((__uint128_t(1) << shift) - value) << (8 * sizeof(Index))) / value + 1);
  }
  __device__ Index quotient(Index n) const {
    if constexpr (sizeof(Index) == 8) {
      return (__umul64hi(n, magic) + n) >> shift;
    } else {
      return (__umulhi(n, magic) + n) >> shift;
    }
  }
  struct Result {
    Index quotient, remainder;
  };
  __device__ Result divide(Index n) const {
    const Index q = quotient(n);
    return {q, n - q * value};
  }
};
using Div32 = Divisor<uint32_t>;
using Div64 = Divisor<uint64_t>;

}  // namespace pipeline
