// The functions of values that element-wise formulas call, in generated kernels and in epilogues.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// Arithmetic, for floats and integers. An integer divided by 0 gives 0.

// These two return NaN if either operand is NaN.
template <class T>
__device__ T larger(T x, T y) {
  return x > y || x != x ? x : y;
}

template <class T>
__device__ T smaller(T x, T y) {
  return x < y || x != x ? x : y;
}

#if __CUDA_ARCH__ >= 800
__device__ inline float larger(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ inline float smaller(float x, float y) { return at_most(x, y); }
#endif

template <class T>
__device__ T absolute(T x) {
  if constexpr (std::is_floating_point_v<T>) {
    return fabsf(x);
  } else {
    return x < 0 ? -x : x;
  }
}

template <class T>
__device__ T squared(T x) {
  return x * x;
}

template <class T>
__device__ T clamped(T x, T low, T high) {
  return smaller(larger(x, low), high);
}

template <class T>
__device__ T divided(T x, T y) {
  return std::is_integral_v<T> && y == 0 ? 0 : x / y;
}

template <class T>
__device__ T truncated_remainder(T x, T y) {
  if constexpr (std::is_floating_point_v<T>) {
    return fmodf(x, y);
  } else {
    return y == 0 ? 0 : x % y;
  }
}

// Returns the remainder that has the sign of y.
template <class T>
__device__ T floored_remainder(T x, T y) {
  const T rest = truncated_remainder(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

template <class T, class Exponent>
__device__ T power(T x, Exponent exponent) {
  if constexpr (std::is_floating_point_v<T>) {
    return powf(x, float(exponent));
  } else if constexpr (std::is_floating_point_v<Exponent>) {
    const double exact = pow(double(x), double(exponent)), nearest = rint(exact);  // pow can be off by an ulp
    return T(fabs(exact - nearest) <= 1e-15 * fabs(exact) ? nearest : exact);
  } else {
    if (exponent < 0) return x == 1 || x == -1 ? (exponent % 2 ? x : 1) : 0;
    T product = 1;
    for (; exponent > 0; exponent /= 2, x *= x) product *= exponent % 2 ? x : 1;
    return product;
  }
}

// Activations.

__device__ inline float sigmoid(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.f + fast_exp2(-1.44269504f * x)));
  return result;
}

__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// 0.5 * (1 + tanh(u)) is sigmoid(2 * u), which keeps its accuracy in the negative tail.
__device__ inline float tanh_gelu(float x) {
  return larger(x, -16.f) * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
}

__device__ inline float finite_or_zero(float x) { return fabsf(x) < INFINITY ? x : 0; }

}  // namespace pipeline
