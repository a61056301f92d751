// The functions that ops' formulas call. `Index` is the generated kernel's unsigned type for offsets and sizes.
#pragma once

#include "elementwise/reducers.cuh"
#include "elementwise/row_team.cuh"

namespace pipeline {

using Signed = std::make_signed_t<Index>;

// Converts an attribute to the type that the generated struct holds it in. Nothing is ever divided by a size of 0.
template <class T, class Attribute>
T as_parameter(Attribute value) {
  return std::is_same_v<T, Divisor<Index>> && value == 0 ? T(1) : T(value);
}

// Tells whether every address is a multiple of 16 bytes, and every size a multiple of kWidth.
template <class... Values>
bool all_aligned(Values... values) {
  return (aligned(std::is_pointer_v<Values> ? 16 : kWidth, values) && ...);
}

// Arithmetic, for floats and integers. An integer divided by 0 gives 0.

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

__device__ inline float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// 0.5 * (1 + tanh(u)) is sigmoid(2 * u), which keeps its accuracy in the negative tail.
__device__ inline float tanh_gelu(float x) {
  return larger(x, -16.f) * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
}

__device__ inline float finite_or_zero(float x) { return fabsf(x) < INFINITY ? x : 0; }

// Indices.

// Returns the index that `value` names on an axis, where a negative one counts from the end, or `size` if none.
__device__ inline Index from_either_end(int64_t value, Index size) {
  const int64_t index = value < 0 ? value + int64_t(size) : value;
  return index >= 0 && index < int64_t(size) ? Index(index) : size;
}

__device__ inline Index nearest_inside(Signed index, Index size) { return clamped<Signed>(index, 0, Signed(size) - 1); }

__device__ inline Index wrapped(Signed index, Index size) { return floored_remainder<Signed>(index, size); }

// Mirrors an index at the first and the last element.
__device__ inline Index reflected(Signed index, Index size) {
  const Index period = 2 * size - 2, distance = truncated_remainder<Index>(absolute(index), period);
  return distance < size ? distance : period - distance;
}

// Interpolation. A point is a coordinate in pixels, and pixel i has its centre at i.

// Returns a whole float as an index. NaN and values that are too large give one that is outside every axis.
__device__ inline Signed whole(float pixel) {
  constexpr Signed kLast = std::numeric_limits<Signed>::max();
  return pixel >= float(kLast) ? kLast : pixel >= 0 ? Signed(pixel) : -1;
}

__device__ inline float linear_weight(float distance, float) { return fmaxf(1 - fabsf(distance), 0.f); }

// This is Keys's cubic convolution kernel, whose parameter is `a`.
__device__ inline float cubic_weight(float distance, float a) {
  const float d = fabsf(distance);
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : d < 2 ? ((a * d - 5 * a) * d + 8 * a) * d - 4 * a : 0;
}

// A grid runs from -1 to 1: between the centres of the corner pixels if kCorners, or else between their outer edges.
template <bool kCorners>
__device__ float pixel_at(float coordinate, float size) {
  // A fused multiply-add would round a point halfway between two pixels unlike the reference.
  return kCorners ? (coordinate + 1) / 2 * (size - 1) : (__fmul_rn(coordinate + 1, size) - 1) / 2;
}

template <bool kCorners>
__device__ float grid_point(float pixel, float size) {
  return kCorners ? (size > 1 ? 2 * pixel / (size - 1) - 1 : -1) : (2 * pixel + 1) / size - 1;
}

template <bool kCorners>
__device__ float border_padded(float point, float size) {
  return clamped(point, 0.f, size - 1);
}

template <bool kCorners>
__device__ float reflection_padded(float point, float size) {
  const float first = kCorners ? 0 : -0.5f, span = kCorners ? size - 1 : size;
  const float distance = span > 0 ? fmodf(fabsf(point - first), 2 * span) : 0;
  return clamped(first + (distance > span ? 2 * span - distance : distance), 0.f, size - 1);
}

}  // namespace pipeline
