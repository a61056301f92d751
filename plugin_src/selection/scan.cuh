// Prefix sums along the middle axis of [outer, length, inner]. Bound by memory.
//
// A thread adds up 8 consecutive values, and the threads that share a tile of a line scan their sums in shared memory.
// A line of several tiles is read twice: first for the tiles' sums, which are then scanned in the same way. The order
// of the additions depends only on the shape, so results repeat exactly.
#pragma once

#include "common/device.cuh"

namespace pipeline {

constexpr int kScanThreads = 256, kScanItems = 8;

// Neighbouring threads take `across` neighbouring lines, and `sharers` threads take a tile of each.
struct ScanLayout {
  int64_t lines, length;
  Div64 inner, tiles;
  int across = 1, sharers = 1;
  bool reverse;

  ScanLayout(int64_t outer, int64_t length, int64_t columns, bool reverse)
      : lines(outer * columns), length(length), inner(std::max<int64_t>(columns, 1)), reverse(reverse) {
    while (across < 32 && 2 * across <= columns) across *= 2;
    while (across * sharers < kScanThreads && kScanItems * sharers < length) sharers *= 2;
    tiles = Div64(std::max<int64_t>(ceil_div(length, kScanItems * sharers), 1));
  }
  int64_t blocks() const { return ceil_div(lines, kScanThreads / sharers) * tiles.value; }
};

// `sums` is [outer, tiles, inner]. With kTileSums the kernel fills it. Otherwise it holds the sum of the tiles before
// each one, or is null if a line is one tile.
template <bool kTileSums, class Sum, class Access>
__global__ void __launch_bounds__(kScanThreads) scan_tiles(Access access, Sum* sums, ScanLayout layout) {
  __shared__ Sum partial[kScanThreads];
  const int thread = threadIdx.x, across = layout.across, team = across * layout.sharers;
  const int share = thread % team / across;
  const auto [group, tile] = layout.tiles.divide(blockIdx.x);
  const int64_t line = (group * (kScanThreads / team) + thread / team) * across + thread % across;
  const auto [outer, column] = layout.inner.divide(line);
  const int64_t inner = layout.inner.value, first = (tile * layout.sharers + share) * kScanItems;
  const int64_t start = (outer * layout.length + (layout.reverse ? layout.length - 1 - first : first)) * inner + column;
  const int64_t step = layout.reverse ? -inner : inner, left = line < layout.lines ? layout.length - first : 0;
  const int64_t slot = (outer * layout.tiles.value + tile) * inner + column;

  wait_for_inputs();
  Sum values[kScanItems], total = 0;
#pragma unroll
  for (int i = 0; i < kScanItems; ++i) values[i] = i < left ? access.read(start + i * step) : Sum(0);
#pragma unroll
  for (int i = 0; i < kScanItems; ++i) total += values[i];
  partial[thread] = total;
  __syncthreads();
  for (int distance = 1; distance < layout.sharers; distance *= 2) {
    if (share >= distance) total += partial[thread - distance * across];
    __syncthreads();
    partial[thread] = total;
    __syncthreads();
  }

  if constexpr (kTileSums) {
    if (line < layout.lines && share == layout.sharers - 1) sums[slot] = total;
  } else if (left > 0) {
    Sum before = share > 0 ? partial[thread - across] : Sum(0);
    if (sums) before += sums[slot];
#pragma unroll
    for (int i = 0; i < kScanItems; ++i) {
      if (i < left) access.write(start + i * step, before, values[i]);
      before += values[i];
    }
  }
}

template <class Sum>
struct ExclusiveInPlace {
  Sum* values;

  __device__ Sum read(int64_t offset) const { return values[offset]; }
  __device__ void write(int64_t offset, Sum before, Sum) const { values[offset] = before; }
};

template <class Sum>
class LineScan {
 public:
  LineScan(int64_t outer, int64_t length, int64_t inner, bool reverse, Workspace& workspace) {
    layouts_.emplace_back(outer, length, inner, reverse);
    while (layouts_.back().tiles.value > 1) {
      const int64_t tiles = layouts_.back().tiles.value;
      sums_.push_back(workspace.take<Sum>(outer * tiles * inner));
      layouts_.emplace_back(outer, tiles, inner, false);
    }
    sums_.push_back(nullptr);
  }

  // `access.read(offset)` returns an element, and `access.write(offset, before, value)` gets it back with the sum of
  // those before it in its line.
  template <class Access>
  void run(Access access, cudaStream_t stream, size_t level = 0) const {
    const ScanLayout& layout = layouts_[level];
    const Grid grid{layout.blocks(), kScanThreads};
    if (level + 1 < layouts_.size()) {
      enqueue(scan_tiles<true, Sum, Access>, grid, stream, access, sums_[level], layout);
      run(ExclusiveInPlace<Sum>{sums_[level]}, stream, level + 1);
    }
    enqueue(scan_tiles<false, Sum, Access>, grid, stream, access, sums_[level], layout);
  }

 private:
  std::vector<ScanLayout> layouts_;
  std::vector<Sum*> sums_;
};

}  // namespace pipeline
