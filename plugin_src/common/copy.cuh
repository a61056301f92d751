// Copies that rearrange runs of bytes. Bound by memory: whatever the runs' alignment, a thread writes 16 aligned bytes.
//
// A `Layout` says where each 16-byte chunk goes, and gives a cursor over the runs that it comes from:
//   auto locator(int64_t first_chunk, int chunks) const;  // for a block: a function from a chunk to its Chunk<Cursor>
//   struct Cursor { const uint8_t* at; int64_t left; void next(const Layout&); };
#pragma once

#include "common/device.cuh"

namespace pipeline {

template <class Cursor>
struct Chunk {
  uint8_t* to;
  int bytes;  // 16, fewer at the end of a tensor, or none past it
  Cursor from;
};

// Every run starts and ends on 16 bytes.
struct AlignedReader {
  static constexpr int kChunks = 4;
  uint4 value;

  template <class Cursor, class Layout>
  __device__ void start(Cursor from, const Layout&) {
    value = *reinterpret_cast<const uint4*>(from.at);
  }
  __device__ uint4 finish() const { return value; }
};

// Every run has 16 bytes or more, so a chunk spans at most two. It reads the aligned words that hold them, and shifts.
struct ShiftingReader {
  static constexpr int kChunks = 2;
  uint32_t words[2][5];
  int skew[2], split;

  // Reads the words that hold bytes `begin` to `end` of the 16 at `at`.
  __device__ void read(int run, const uint8_t* at, int begin, int end) {
    skew[run] = uintptr_t(at) % 4;
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      const int first = 4 * i - skew[run];
      words[run][i] = first + 4 > begin && first < end ? *reinterpret_cast<const uint32_t*>(at + first) : 0;
    }
  }
  template <class Cursor, class Layout>
  __device__ void start(Cursor from, const Layout& layout) {
    split = min(from.left, int64_t(16));
    read(0, from.at, 0, split);
    if (split == 16) return;
    from.next(layout);
    read(1, from.at - split, split, 16);
  }
  __device__ uint4 finish() const {
    uint32_t out[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = __funnelshift_r(words[0][i], words[0][i + 1], 8 * skew[0]);
    if (split < 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t second = __funnelshift_lc(0, ~0u, 8 * max(split - 4 * i, 0));
        out[i] = (out[i] & ~second) | (__funnelshift_r(words[1][i], words[1][i + 1], 8 * skew[1]) & second);
      }
    }
    return {out[0], out[1], out[2], out[3]};
  }
};

// Runs of any whole number of Units.
template <class Unit>
struct UnitReader {
  static constexpr int kChunks = sizeof(Unit) == 4 ? 2 : 1;
  Vec<Unit, 16 / sizeof(Unit)> units;

  template <class Cursor, class Layout>
  __device__ void start(Cursor from, const Layout& layout) {
#pragma unroll
    for (Unit& unit : units.at) {
      if (from.left == 0) from.next(layout);
      unit = *reinterpret_cast<const Unit*>(from.at);
      from.at += sizeof(Unit), from.left -= sizeof(Unit);
    }
  }
  __device__ uint4 finish() const { return reinterpret_cast<const uint4&>(units); }
};

template <class Reader, class Layout>
__global__ void __launch_bounds__(256) copy_kernel(const __grid_constant__ Layout layout, int64_t chunks) {
  Reader readers[Reader::kChunks];
  uint4* targets[Reader::kChunks] = {};
  const auto locate = layout.locator(blockIdx.x * int64_t(256 * Reader::kChunks), 256 * Reader::kChunks);
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < Reader::kChunks; ++i) {
    const int64_t index = (blockIdx.x * int64_t(Reader::kChunks) + i) * 256 + threadIdx.x;
    if (index >= chunks) continue;
    auto [to, bytes, from] = locate(index);
    if (bytes == 16 && (std::is_same_v<Reader, AlignedReader> || uintptr_t(to) % 16 == 0)) {
      readers[i].start(from, layout);
      targets[i] = reinterpret_cast<uint4*>(to);
    } else if constexpr (!std::is_same_v<Reader, AlignedReader>) {
#pragma unroll 1
      for (int byte = 0; byte < bytes; ++byte, --from.left) {
        if (from.left == 0) from.next(layout);
        to[byte] = *from.at++;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Reader::kChunks; ++i) {
    if (targets[i]) *targets[i] = readers[i].finish();
  }
}

// `bits` is the OR of every pointer and run length.
template <class Layout>
void copy_runs(const Layout& layout, int64_t chunks, uintptr_t bits, int64_t shortest_run, cudaStream_t stream) {
  const auto start = [&](auto reader) {
    using Reader = decltype(reader);
    enqueue(copy_kernel<Reader, Layout>, {ceil_div(chunks, 256 * Reader::kChunks), 256}, stream, layout, chunks);
  };
  bits % 16 == 0       ? start(AlignedReader{})
  : bits % 4 == 0      ? start(UnitReader<uint32_t>{})
  : shortest_run >= 16 ? start(ShiftingReader{})
  : bits % 2 == 0      ? start(UnitReader<uint16_t>{})
                       : start(UnitReader<uint8_t>{});
}

__device__ inline int chunk_bytes(int64_t left) { return max(min(left, int64_t(16)), int64_t(0)); }

template <class Source>
struct GatheredRows {
  const uint8_t *in, *zeros;
  uint8_t* out;
  int64_t bytes;
  Div64 length;
  Source source;

  __device__ const uint8_t* start(int64_t row) const {
    const int64_t from = source(row);
    return from < 0 ? zeros : in + from * length.value;
  }
  struct Cursor {
    const uint8_t* at;
    int64_t left, row;
    const uint8_t* const* tabled;
    __device__ void next(const GatheredRows& rows) {
      at = tabled ? *++tabled : rows.start(++row), left = rows.length.value;
    }
  };
  // A block works out where its rows come from once, if they are few enough.
  __device__ auto locator(int64_t first_chunk, int chunks) const {
    __shared__ const uint8_t* table[256];
    const int64_t first = length.quotient(16 * first_chunk),
                  last = length.quotient(min(16 * (first_chunk + chunks), bytes) - 1);
    const bool tabled = last - first < 256;
    if (tabled && first + threadIdx.x <= last) table[threadIdx.x] = start(first + threadIdx.x);
    __syncthreads();
    return [this, first, tabled](int64_t chunk) -> Chunk<Cursor> {
      const auto [row, column] = length.divide(16 * chunk);
      const uint8_t* const* entry = tabled ? table + int(row - first) : nullptr;
      const Cursor from{(tabled ? *entry : start(row)) + column, int64_t(length.value - column), int64_t(row), entry};
      return {out + 16 * chunk, chunk_bytes(bytes - 16 * chunk), from};
    };
  }
};

// out[row] = in[source(row)], or `zeros` where that is negative. `zeros` is aligned.
template <class Source>
void gather_rows(const void* in, void* out, int64_t rows, int64_t row_bytes, Source source, cudaStream_t stream,
                 const void* zeros = nullptr) {
  const GatheredRows<Source> layout{static_cast<const uint8_t*>(in),
                                    static_cast<const uint8_t*>(zeros),
                                    static_cast<uint8_t*>(out),
                                    rows * row_bytes,
                                    row_bytes,
                                    source};
  copy_runs(layout, ceil_div(layout.bytes, 16), uintptr_t(in) | uintptr_t(out) | row_bytes, row_bytes, stream);
}

// The last of `items` whose `start` is at or before `position`.
template <class Item, int N>
__device__ int item_at(const Item (&items)[N], int64_t position) {
  int low = 0;
#pragma unroll
  for (int count = N; count > 1; count -= count / 2) {
    if (items[low + count / 2].start <= position) low += count / 2;
  }
  return low;
}

}  // namespace pipeline
