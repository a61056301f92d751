// What a generated kernel can call. `Index` is its unsigned type for offsets and sizes.
#pragma once

#include "elementwise/functions.cuh"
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
