// Prefix sums along the middle axis of [outer, length, inner]. Bound by memory.
//
// A thread adds up 8 consecutive values, or 16 of a long line, and the threads that share a tile of a line scan their
// sums. A line of several tiles is read twice: first for the tiles' sums, which are then scanned in the same way. The
// order of the additions depends only on the shape, so results repeat exactly.
#pragma once

#include "elementwise/team_place.cuh"

namespace pipeline {

constexpr int kScanThreads = 256, kFewItems = 8, kManyItems = 16;

// Neighbouring threads take `across` neighbouring lines, and `sharers` threads take a tile of each.
struct ScanLayout {
  int64_t lines, length;
  Div64 inner, tiles;
  int across = 1, sharers = 1, items;
  bool reverse;

  ScanLayout(int64_t outer, int64_t length, int64_t columns, bool reverse, int items)
      : lines(outer * columns), length(length), inner(std::max<int64_t>(columns, 1)), items(items), reverse(reverse) {
    while (across < 32 && 2 * across <= columns) across *= 2;
    while (across * sharers < kScanThreads && items * sharers < length) sharers *= 2;
    tiles = Div64(std::max<int64_t>(ceil_div(length, items * sharers), 1));
  }
  int64_t blocks() const { return ceil_div(lines, kScanThreads / sharers) * tiles.value; }
};

// Returns the sum of `own` over the threads that come before this one in its line.
template <class Sum>
__device__ Sum sum_before(Sum own, int across, int team) {
  __shared__ Sum totals[kScanThreads];
  const int in_warp = min(team, 32), lane = threadIdx.x & (in_warp - 1);
  for (int distance = across; distance < in_warp; distance *= 2) {
    const Sum other = __shfl_up_sync(~0u, own, distance);
    if (lane >= distance) own += other;
  }
  const Sum previous = __shfl_up_sync(~0u, own, across % 32);
  Sum before = lane >= across ? previous : Sum(0);
  if (team <= 32) return before;
  totals[threadIdx.x] = own;
  __syncthreads();
  for (int warp = threadIdx.x & -team; warp + 32 <= threadIdx.x; warp += 32)
    before += totals[warp + 32 - across + (lane & (across - 1))];
  return before;
}

// Moves a tile's values between threads. If `to_runs`, thread t gives every kScanThreads-th from t on, and gets a run
// of consecutive ones. Otherwise it is the other way round.
template <class Sum, int kItems>
__device__ void exchange(Sum (&values)[kItems], bool to_runs) {
  __shared__ Sum tile[kScanThreads * (kItems + 1)];  // the padding keeps the runs clear of bank conflicts
  const auto at = [&](int i, bool in_run) -> Sum& {
    const int index = in_run ? threadIdx.x * kItems + i : i * kScanThreads + threadIdx.x;
    return tile[index + index / kItems];
  };
#pragma unroll
  for (int i = 0; i < kItems; ++i) at(i, !to_runs) = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItems; ++i) values[i] = at(i, to_runs);
}

// `sums` is [outer, tiles, inner]. With kTileSums the kernel fills it. Otherwise it holds the sum of the tiles before
// each one, or is null if a line is one tile. That second pass starts from the end, which is still in the cache.
template <bool kTileSums, int kItems, class Sum, class Access>
__global__ void __launch_bounds__(kScanThreads) scan_tiles(Access access, Sum* sums, ScanLayout layout) {
  const TeamPlace<kScanThreads> place(layout.across, layout.sharers);
  const auto [group, tile] = layout.tiles.divide(kTileSums ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const int64_t line = group * place.lines + place.line, inner = layout.inner.value;
  const auto [outer, column] = layout.inner.divide(line);
  // If one line has the whole block, neighbouring threads read and write neighbouring values.
  const bool striped = layout.sharers == kScanThreads;
  const int spacing = striped ? kScanThreads : 1;
  const int64_t first = tile * layout.sharers * kItems + place.share * (striped ? 1 : kItems);
  const int64_t start = (outer * layout.length + (layout.reverse ? layout.length - 1 - first : first)) * inner + column;
  const int64_t step = (layout.reverse ? -inner : inner) * spacing;
  const int left = line < layout.lines ? min(layout.length - first, int64_t(kScanThreads * kItems)) : 0;
  const int64_t slot = (outer * layout.tiles.value + tile) * inner + column;

  wait_for_inputs();
  Sum values[kItems], run[kItems], total = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) run[i] = values[i] = i * spacing < left ? access.read(start + i * step) : Sum(0);
  const Sum carried = !kTileSums && sums && line < layout.lines ? sums[slot] : Sum(0);
  if (striped && !kTileSums) exchange(run, /*to_runs=*/true);
#pragma unroll
  for (int i = 0; i < kItems; ++i) total += run[i];
  Sum before = sum_before(total, layout.across, place.size) + carried;

  if constexpr (kTileSums) {
    if (line < layout.lines && place.share == layout.sharers - 1) sums[slot] = before + total;
  } else {
#pragma unroll
    for (Sum& value : run) {
      const Sum own = value;
      value = before, before += own;
    }
    if (striped) exchange(run, /*to_runs=*/false);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i * spacing < left) access.write(start + i * step, run[i], values[i]);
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
    // The room is that of the smaller tiles, so that it does not shrink as the line grows.
    int64_t room = length;
    for (;; length = layouts_.back().tiles.value, reverse = false) {
      const bool many = length >= 1 << 20 || (outer * inner == 1 && length > kFewItems * kScanThreads);
      layouts_.emplace_back(outer, length, inner, reverse, many ? kManyItems : kFewItems);
      if (layouts_.back().tiles.value == 1) break;
    }
    while ((room = ScanLayout(outer, room, inner, false, kFewItems).tiles.value) > 1)
      sums_.push_back(workspace.take<Sum>(outer * room * inner));
    sums_.resize(layouts_.size() - 1);
    sums_.push_back(nullptr);
  }

  // `access.read(offset)` returns an element, and `access.write(offset, before, value)` gets it back with the sum of
  // those before it in its line.
  template <class Access>
  void run(Access access, cudaStream_t stream, size_t level = 0) const {
    const ScanLayout& layout = layouts_[level];
    const Grid grid{layout.blocks(), kScanThreads};
    const bool many = layout.items == kManyItems;
    if (level + 1 < layouts_.size()) {
      enqueue(many ? scan_tiles<true, kManyItems, Sum, Access> : scan_tiles<true, kFewItems, Sum, Access>, grid, stream,
              access, sums_[level], layout);
      run(ExclusiveInPlace<Sum>{sums_[level]}, stream, level + 1);
    }
    enqueue(many ? scan_tiles<false, kManyItems, Sum, Access> : scan_tiles<false, kFewItems, Sum, Access>, grid, stream,
            access, sums_[level], layout);
  }

 private:
  std::vector<ScanLayout> layouts_;
  std::vector<Sum*> sums_;
};

}  // namespace pipeline
