// A thread's place in a block whose teams each take `across` neighbouring lines, with `sharers` threads for a line.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// Both counts are powers of two, so nothing is divided: on short lines, divisions would take longer than the work.
template <int kThreads>
struct TeamPlace {
  int size, share;
  int lines, line;  // how many lines the block takes, and which of them is the thread's

  __device__ TeamPlace(int across, int sharers) : size(across * sharers) {
    const int across_bits = __ffs(across) - 1, sharer_bits = __ffs(sharers) - 1;
    share = threadIdx.x >> across_bits & (sharers - 1);
    lines = kThreads >> sharer_bits;
    line = (threadIdx.x & -size) >> sharer_bits | (threadIdx.x & (across - 1));
  }
};

}  // namespace pipeline
