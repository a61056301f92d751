// Works out where a convolution's taps fall, with or without deformable offsets.
#pragma once

#include "common/device.cuh"

// The four pixels around a sampling point, from (y, x). A corner outside the image has its bit in `inside` clear.
struct Sample {
  int y, x, inside;
  float weights[4];
};

struct Geometry {
  const T *offset, *mask, *bias;
  T* out;
  const T* residual;
  int channels, height, width, out_channels, groups, deformable_groups;
  int stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
  int64_t pixels;  // of the result, over the whole batch
  Div64 plane;
  Div32 out_width, taps, kernel_width;

  struct Displacement {
    const T *dy, *dx, *gain;  // without a mask, gain is dy
  };
  __device__ Displacement displacement(int64_t pixel, int deformable_group, int tap) const {
    const auto [image, position] = plane.divide(pixel);
    const int64_t first = ((image * deformable_groups + deformable_group) * taps.value + tap) * plane.value;
    const T* dy = offset + 2 * first + position;
    return {dy, dy + plane.value, mask ? mask + first + position : dy};
  }

  __device__ Sample sample(int64_t pixel, int deformable_group, int tap) const {
    const auto [out_y, out_x] = out_width.divide(plane.divide(pixel).remainder);
    const auto [i, j] = kernel_width.divide(tap);
    Sample s{int(out_y * stride_y + i * dilation_y) - padding_y, int(out_x * stride_x + j * dilation_x) - padding_x};
    if constexpr (kDeformable) {
      const Displacement at = displacement(pixel, deformable_group, tap);
      const float dy = *at.dy, dx = *at.dx, gain = mask ? float(*at.gain) : 1.f;
      if (!(fabsf(dy) < 0x1p24f && fabsf(dx) < 0x1p24f)) return s;  // NaN too
      // The fraction comes from the offset alone, so it is exact however large the map is.
      const float down = dy - floorf(dy), right = dx - floorf(dx);
      s.y += int(floorf(dy)), s.x += int(floorf(dx));
#pragma unroll
      for (int c = 0; c < 4; ++c) s.weights[c] = (c / 2 ? down : 1 - down) * (c % 2 ? right : 1 - right) * gain;
    }
#pragma unroll
    for (int c = 0; c < kCorners; ++c)
      s.inside |= (unsigned(s.y + c / 2) < height && unsigned(s.x + c % 2) < width) << c;
    return s;
  }

  __device__ void prefetch_sample(int64_t pixel, int deformable_group, int tap) const {
    const Displacement at = displacement(pixel, deformable_group, tap);
    for (const T* value : {at.dy, at.dx, at.gain}) asm volatile("prefetch.global.L1 [%0];" ::"l"(value));
  }

  // Where the result's first channel lies for a pixel, in NCHW.
  __device__ T* result(int64_t pixel) const {
    const auto [image, position] = plane.divide(pixel);
    return out + image * out_channels * plane.value + position;
  }

  static constexpr int kCorners = kDeformable ? 4 : 1;
};
