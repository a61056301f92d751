// A convolution's window along one axis, for kernels that know it at compile time.
#pragma once

#include "common/device.cuh"

template <int kTaps_, int kStride_, int kDilation_>
struct WindowAxis {
  static constexpr int kTaps = kTaps_, kStride = kStride_, kDilation = kDilation_;

  // Returns how many pixels lie under this many neighbouring windows.
  __host__ __device__ static constexpr int span(int windows) {
    return (windows - 1) * kStride + (kTaps - 1) * kDilation + 1;
  }
  // Returns the tap with which a window reads one of those pixels, or -1 if it does not.
  __device__ static constexpr int tap(int window, int pixel) {
    const int offset = pixel - window * kStride;
    return offset >= 0 && offset % kDilation == 0 && offset / kDilation < kTaps ? offset / kDilation : -1;
  }
};

using Down = WindowAxis<kTapsY, kStrideY, kDilationY>;
using Across = WindowAxis<kTapsX, kStrideX, kDilationX>;
