// Finds the `count` smallest keys of each row, in order. Equal keys come in the order of their indices.
//
// A block sorts tiles of up to 2048 entries in shared memory with a bitonic network, which drops the entries that can
// no longer be among the smallest. Each later launch merges neighbouring runs, until a row is one run. The network's
// barriers bound its speed.
#pragma once

#include "common/device.cuh"

namespace pipeline {

template <class T>
using KeyOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// Returns an unsigned key that orders as the value does. Both zeros are equal, and NaN is above infinity.
template <class T>
__device__ KeyOf<T> ascending_key(T value) {
  using Key = KeyOf<T>;
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (std::is_integral_v<T>) {
    return std::is_signed_v<T> ? Key(value) ^ kSign : Key(value);
  } else {
    const Key bits = __float_as_uint(float(value)), magnitude = bits & ~kSign;
    if (magnitude > 0x7F800000) return ~Key(0);
    return bits & kSign ? kSign - magnitude : kSign + magnitude;
  }
}

template <class Key>
struct alignas(2 * sizeof(Key)) SortEntry {
  Key key;
  uint32_t index;

  __device__ bool operator<(const SortEntry& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

// How a row is stored between launches: for each `span` of its `length` values, a sorted run of the `width` smallest.
struct SortedRuns {
  int64_t length, span, width;

  __host__ __device__ int64_t size_of(int64_t run) const {
    const int64_t left = length - run * span;
    return left <= 0 ? 0 : left < width ? left : width;
  }
  int64_t entries() const { return length / span * width + size_of(length / span); }
  bool whole() const { return span >= length; }
};

template <class Key>
struct StoreRuns {
  SortEntry<Key>* entries;
  int64_t per_row;

  __device__ void operator()(int64_t row, int64_t position, SortEntry<Key> entry) const {
    entries[row * per_row + position] = entry;
  }
};

constexpr int kLargestSortTile = 2048, kFewestSortEntries = 512, kMergeThreads = 256;

// A block holds two entries for each thread, which are several tiles if rows are short. `runs.span` is the size of a
// tile, and `kept` is `runs.width` rounded up to a power of two.
template <class Key, class Source, class Sink>
__global__ void __launch_bounds__(kLargestSortTile / 2)
    sort_tiles(Source source, Sink sink, int64_t rows, SortedRuns runs, Div64 tiles_per_row, int kept) {
  __shared__ SortEntry<Key> entries[kLargestSortTile];
  const int thread = threadIdx.x, held = 2 * blockDim.x, tile = runs.span;
  const int64_t first_tile = blockIdx.x * int64_t(held / tile);
  wait_for_inputs();
  for (int i = thread; i < held; i += blockDim.x) {
    const auto [row, run] = tiles_per_row.divide(first_tile + i / tile);
    const int64_t index = run * tile + i % tile;
    SortEntry<Key> entry{~Key(0), ~0u};
    if (int64_t(row) < rows && index < runs.length) entry = {source(row, index), uint32_t(index)};
    entries[i] = entry;
  }
  __syncthreads();

  const auto order = [&](int low, int high) {
    const SortEntry<Key> a = entries[low], b = entries[high];
    if (b < a) entries[low] = b, entries[high] = a;
  };
  // Each round merges the pairs of sorted runs that start `half` apart, with `run` threads for a pair.
  for (int half = 1; half < tile; half *= 2) {
    const int run = min(half, kept), base = thread / run * 2 * half, lane = thread & (run - 1);
    if (base < held) order(base + lane, base + half + run - 1 - lane);
    __syncthreads();
    const bool needed = base < held && (half < kept || 2 * lane < run);
    for (int step = run / 2; step > 0; step /= 2) {
      const int low = base + 2 * lane - (lane & (step - 1));
      if (needed) order(low, low + step);
      step > 1 && step <= 32 ? __syncwarp() : __syncthreads();  // short steps stay within a warp's 64 entries
    }
  }

  for (int i = thread; i < held; i += blockDim.x) {
    const auto [row, run] = tiles_per_row.divide(first_tile + i / tile);
    if (int64_t(row) < rows && i % tile < runs.size_of(run)) sink(row, run * runs.width + i % tile, entries[i]);
  }
}

// A thread takes one entry, and finds its place by a binary search in the run that its own is merged with.
template <class Key, class Sink>
__global__ void __launch_bounds__(kMergeThreads) merge_runs(const SortEntry<Key>* entries, Sink sink, int64_t total,
                                                            SortedRuns runs, Div64 per_row, int64_t merged_width) {
  const int64_t i = blockIdx.x * int64_t(kMergeThreads) + threadIdx.x;
  wait_for_inputs();
  if (i >= total) return;
  const auto [row, position] = per_row.divide(i);
  const int64_t run = uint32_t(position) / uint32_t(runs.width), other = row * per_row.value + (run ^ 1) * runs.width;
  const SortEntry<Key> entry = entries[i];
  int64_t low = 0, high = runs.size_of(run ^ 1);
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (entries[other + middle] < entry) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const int64_t rank = position - run * runs.width + low;
  if (rank < merged_width) sink(row, run / 2 * merged_width + rank, entry);
}

template <class Key>
class RowSort {
 public:
  RowSort(int64_t rows, int64_t length, int64_t count, Workspace& workspace) : rows_(rows), count_(count) {
    require(length <= INT32_MAX, "an axis of more than 2^31 values cannot be sorted");
    const int64_t tile = power_of_two(std::min<int64_t>(length, kLargestSortTile));
    tiles_ = {length, tile, std::min(count, tile)};
    if (tiles_.whole()) return;
    for (auto& buffer : buffers_) buffer = workspace.take<SortEntry<Key>>(rows * tiles_.entries());
  }

  // `source(row, index)` returns a key, and `sink(row, rank, entry)` takes each of the smallest.
  template <class Source, class Sink>
  void run(Source source, Sink sink, cudaStream_t stream) const {
    if (rows_ == 0 || count_ == 0) return;
    if (tiles_.whole()) return sort(source, sink, stream);
    sort(source, StoreRuns<Key>{buffers_[0], tiles_.entries()}, stream);
    SortedRuns runs = tiles_;
    for (int from = 0;; from ^= 1) {
      const SortedRuns merged{runs.length, 2 * runs.span, std::min(count_, 2 * runs.span)};
      if (merged.whole()) return merge(buffers_[from], sink, runs, merged, stream);
      merge(buffers_[from], StoreRuns<Key>{buffers_[from ^ 1], merged.entries()}, runs, merged, stream);
      runs = merged;
    }
  }

 private:
  static int power_of_two(int64_t least) {
    int power = 1;
    while (power < least) power *= 2;
    return power;
  }

  template <class Source, class Sink>
  void sort(Source source, Sink sink, cudaStream_t stream) const {
    const int held = std::max<int>(tiles_.span, kFewestSortEntries);
    const int64_t per_row = ceil_div(tiles_.length, tiles_.span);
    enqueue(sort_tiles<Key, Source, Sink>, {ceil_div(rows_ * per_row, held / tiles_.span), held / 2}, stream, source,
            sink, rows_, tiles_, Div64(per_row), power_of_two(tiles_.width));
  }

  template <class Sink>
  void merge(const SortEntry<Key>* entries, Sink sink, SortedRuns runs, SortedRuns merged, cudaStream_t stream) const {
    const int64_t total = rows_ * runs.entries();
    enqueue(merge_runs<Key, Sink>, {ceil_div(total, kMergeThreads), kMergeThreads}, stream, entries, sink, total, runs,
            Div64(runs.entries()), merged.width);
  }

  int64_t rows_, count_;
  SortedRuns tiles_;
  SortEntry<Key>* buffers_[2] = {};
};

}  // namespace pipeline
