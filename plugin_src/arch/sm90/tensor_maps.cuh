// The host code that describes tensors to TMA. Outside a tensor, loads give zeros and stores do nothing.
//
// A box's rows are `box_bytes` long, which is 32, 64 or 128, and lie in shared memory in the swizzle of that width.
#pragma once

#include <cuda.h>

#include "common/plugin.cuh"

namespace pipeline {

// Finds a function of the driver, which plugins do not link to.
template <class Function>
Function* driver_function(const char* name) {
  void* function;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function*>(function);
}

template <class T>
constexpr CUtensorMapDataType kTmaType = sizeof(T) == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                         : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                          : CU_TENSOR_MAP_DATA_TYPE_UINT32;

inline CUtensorMapSwizzle tma_swizzle(int bytes) {
  return bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
         : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : CU_TENSOR_MAP_SWIZZLE_32B;
}

struct TmaAxis {
  int64_t length, stride;  // in elements
  int box = 1;
};

// Describes a tensor with rows of `columns` elements. Its other axes are `outer`, from the innermost.
template <class T, int kOuter>
CUtensorMap tensor_map(const T* data, int64_t columns, int box_bytes, const TmaAxis (&outer)[kOuter]) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t shape[kOuter + 1] = {cuuint64_t(columns)}, strides[kOuter];
  cuuint32_t box[kOuter + 1] = {cuuint32_t(box_bytes / sizeof(T))}, steps[kOuter + 1] = {1};
  for (int i = 0; i < kOuter; ++i) {
    shape[i + 1] = outer[i].length, strides[i] = outer[i].stride * sizeof(T);
    box[i + 1] = outer[i].box, steps[i + 1] = 1;
  }
  CUtensorMap map;
  require(encode(&map, kTmaType<T>, kOuter + 1, const_cast<T*>(data), shape, strides, box, steps,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, tma_swizzle(box_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
          "cuTensorMapEncodeTiled refused a tensor");
  return map;
}

// Describes a stack of row-major matrices.
template <class T>
CUtensorMap tensor_map(const T* data, int64_t matrices, int64_t rows, int64_t columns, int64_t row_stride, int box_rows,
                       int box_bytes) {
  return tensor_map(data, columns, box_bytes, {{rows, row_stride, box_rows}, {matrices, rows * row_stride}});
}

// Where a convolution's windows start along one axis of an image: `count` places, `stride` apart, from `first`.
struct WindowStarts {
  int length, first, stride, count;

  int past_last_pixel() const { return first + (count - 1) * stride - (length - 1); }
  bool fits_tma() const {
    const auto [lowest, highest] = std::minmax({first, past_last_pixel()});
    return stride <= 8 && lowest >= -128 && highest <= 127;
  }
};

// Describes images [batch, height, width, channels] in im2col mode. A box holds `box_bytes` of channels, for one tap of
// each of `box_pixels` consecutive windows.
template <class T>
CUtensorMap im2col_map(const T* data, int64_t batch, WindowStarts y, WindowStarts x, int64_t channels, int box_pixels,
                       int box_bytes) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const cuuint64_t shape[] = {cuuint64_t(channels), cuuint64_t(x.length), cuuint64_t(y.length), cuuint64_t(batch)};
  const cuuint64_t pixel = channels * sizeof(T), strides[] = {pixel, pixel * x.length, pixel * x.length * y.length};
  const int lower[] = {x.first, y.first}, upper[] = {x.past_last_pixel(), y.past_last_pixel()};
  const cuuint32_t steps[] = {1, cuuint32_t(x.stride), cuuint32_t(y.stride), 1};
  CUtensorMap map;
  require(encode(&map, kTmaType<T>, 4, const_cast<T*>(data), shape, strides, lower, upper, box_bytes / sizeof(T),
                 box_pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, tma_swizzle(box_bytes),
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
          "cuTensorMapEncodeIm2col refused a tensor");
  return map;
}

}  // namespace pipeline
