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

// Lets `kernel` be launched with `bytes` of dynamic shared memory. All threads share a kernel's limit, so it is only
// ever set to one value: the most that the device allows.
template <class Kernel>
void allow_shared(Kernel kernel, size_t bytes) {
  if (bytes <= 32 << 10) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  if (bytes <= size_t(attributes.maxDynamicSharedSizeBytes)) return;
  const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - attributes.sharedSizeBytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
}

// Returns how many blocks of `kernel` the device runs at once.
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
  int cluster = 1;

  // Blocks that start early crowd onto the first SMs that the previous kernel leaves free. This spreads a small grid
  // out by asking for so much shared memory that an SM fits only its even share of blocks, or one more if `spare`.
  Grid spread(bool spare) const {
    const int64_t per_sm = ceil_div(blocks, sm_count());
    if (compute_major() < 9 || per_sm > 3) return *this;
    const size_t part = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) / (per_sm + 1);
    return {blocks, threads, std::max(shared, spare ? part - 1024 : part + 512), cluster};  // CUDA adds 1 KiB to each
  }
};

template <class... Params, class... Args>
void enqueue(void (*kernel)(Params...), Grid grid, cudaStream_t stream, const Args&... args) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "the tensor needs more than 2^31 thread blocks");
  allow_shared(kernel, grid.shared);
  cudaLaunchAttribute options[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                   {cudaLaunchAttributeClusterDimension}};
  options[0].val.programmaticStreamSerializationAllowed = 1;
  options[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const unsigned used = compute_major() < 9 ? 0 : grid.cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), grid.shared, stream, options, used};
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

// The compiler sometimes splits a plain store into single elements. This one it cannot.
template <class T, int N>
__device__ void store_global(T* to, const Vec<T, N>& values) {
  if constexpr (sizeof values == 16 || sizeof values == 8) {
    using Words = std::conditional_t<sizeof values == 16, uint4, uint2>;
    __stwb(reinterpret_cast<Words*>(to), reinterpret_cast<const Words&>(values));
  } else {
    store(to, values);
  }
}

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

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

using Fp8 = __nv_fp8_e4m3;

// Adding this leaves a float's nearest integer in its low bits, at a quarter of the cost of a conversion.
constexpr float kRounder = 0x1.8p23f;

template <int N>
__device__ Vec<int8_t, N> low_bytes(const Vec<float, N>& values) {
  Vec<int8_t, N> bytes;
  if constexpr (N % 4 == 0) {
    const auto pair = [&](int i) {
      return __byte_perm(__float_as_uint(values[i]), __float_as_uint(values[i + 1]), 0x40);
    };
#pragma unroll
    for (int i = 0; i < N; i += 4) reinterpret_cast<uint32_t&>(bytes[i]) = __byte_perm(pair(i), pair(i + 2), 0x5410);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) bytes[i] = int8_t(__float_as_uint(values[i]));
  }
  return bytes;
}

// Converts each element. 8-bit types saturate.
template <class To, class From, int N>
__device__ Vec<To, N> convert(const Vec<From, N>& from) {
  Vec<To, N> to;
  if constexpr (std::is_same_v<To, From>) {
    to = from;
  } else if constexpr (std::is_same_v<To, int8_t>) {
    Vec<float, N> shifted;
#pragma unroll
    for (int i = 0; i < N; ++i) shifted[i] = fminf(fmaxf(from[i], -128.f), 127.f) + kRounder;
    to = low_bytes(shifted);
  } else if constexpr (std::is_same_v<To, Fp8> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      reinterpret_cast<uint16_t&>(to[i]) = __nv_cvt_float2_to_fp8x2({from[i], from[i + 1]}, __NV_SATFINITE, __NV_E4M3);
    }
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

// The scale that fits a row's largest magnitude into Q. A NaN in the row makes the scale NaN.
template <class Q>
struct RowScale {
  float top = 1e-30f, value, inverse;

  __device__ void add(float x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(fabsf(x)));
#else
    top = __uint_as_float(max(__float_as_uint(top), __float_as_uint(x) & 0x7FFFFFFF));
#endif
  }
  template <int kLanes>
  __device__ void finish() {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) add(__shfl_xor_sync(~0u, top, step));
    value = top * (std::is_same_v<Q, int8_t> ? 1 / 127.f : 1 / 448.f), inverse = __fdividef(1.f, value);
  }
  template <int N>
  __device__ Vec<Q, N> quantize(Vec<float, N> values) const {
    constexpr bool kIntegers = std::is_same_v<Q, int8_t>;
#pragma unroll
    for (float& x : values.at) x = kIntegers ? fmaf(x, inverse, kRounder) : x * inverse;
    if constexpr (kIntegers) {
      return low_bytes(values);
    } else {
      return convert<Q>(values);
    }
  }
};

// How a block shares out reductions: `across` neighbouring lines side by side, and `sharers` threads for each.
struct Team {
  int across = 1, sharers = 1;

  Team(int64_t neighbours, int64_t length, int threads) {
    while (across < 32 && 2 * across <= neighbours) across *= 2;
    while (across * sharers < threads && 4 * sharers < length) sharers *= 2;
  }
};

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Returns the smaller value, or NaN if x is NaN.
__device__ inline float at_most(float x, float limit) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return x > limit ? limit : x;
#endif
}

// The erf form of GELU. For 16-bit results it is max(x, 0) - |x| * 2^P(|x|), where P is fitted to within 5e-7.
// A form with tanh is biased on the many negative inputs, and that adds up: 1e-5 in the tanh is 1e-3 in Swin's logits.
// An infinite x would meet a factor of 0, so it is clamped. kFinite saves that instruction where x cannot be infinite.
template <class T, bool kFinite = false>
__device__ float gelu(float x) {
  constexpr float kFlat = 16;  // from here on, the normal distribution's tail rounds to 0
  if constexpr (sizeof(T) == 4) {
    return -0.5f * at_most(-x, kFlat) * (1.f + erff(x * 0.70710678f));
  } else {
    const float size = kFinite ? fabsf(x) : at_most(fabsf(x), kFlat);
    float power = -0.000473308948f;
    for (float term : {0.00708455216f, -0.0518273629f, -0.45999247f, -1.15078783f, -1.00003763f})
      power = fmaf(power, size, term);
    return fmaf(-size, fast_exp2(power), fmaxf(x, 0.f));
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
