// The sizes of a batch of images. A tensor with one spatial axis has a height of 1.
#pragma once

#include "common/plugin.cuh"

struct Images {
  int64_t batch, channels, height, width;

  static Images of(const Tensor& t) { return {t.dim(0), t.dim(1), t.rank == 4 ? t.dim(2) : 1, t.dim(-1)}; }
  static Images of_channels_last(const Tensor& t) {
    return {t.dim(0), t.dim(-1), t.rank == 4 ? t.dim(1) : 1, t.dim(-2)};
  }
  int64_t area() const { return height * width; }
  int64_t count() const { return batch * channels * area(); }
};
