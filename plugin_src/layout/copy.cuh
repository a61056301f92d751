// Copies that rearrange runs of bytes. Bound by memory: whatever the runs' alignment, a thread writes 16 aligned bytes.
//
// A `Layout` says where each 16-byte chunk of a block goes, and gives a cursor over the runs that it comes from:
//   int64_t plan(int block_bytes);         // returns the number of blocks
//   auto locator(int block_bytes) const;   // a function from a chunk's first byte in the block to its Chunk<Cursor>
//   struct Cursor { const uint8_t* at; int left; void next(const Layout&); bool narrow(const Layout&); };
#pragma once

#include "common/device.cuh"
#include "common/tactics.cuh"

namespace pipeline {

template <class Cursor>
struct Chunk {
  uint8_t* to;
  int bytes;  // left to write from here on
  Cursor from;
};

// Inside a block, sizes are capped at this, so that a thread's arithmetic is 32-bit.
constexpr int64_t kLongRun = 1 << 20;

struct RunLength {
  Div64 whole;
  Div32 capped;
  RunLength(int64_t bytes = 1) : whole(bytes), capped(std::min<int64_t>(bytes, +kLongRun)) {}
};

// A block's piece, from `position` up to `end` at most, of a sequence of equal runs.
struct Runs {
  Div32 length;
  int64_t first, skipped;  // the first run, and its bytes before the piece
  int first_left, bytes;

  __device__ Runs(const RunLength& run, int64_t position, int64_t end) : length(run.capped) {
    first = run.whole.quotient(position), skipped = position - first * run.whole.value;
    first_left = min(int64_t(run.whole.value) - skipped, kLongRun), bytes = min(end - position, kLongRun);
  }
  struct Place {
    int run;  // counted from the first
    int64_t column;
    int left;
  };
  __device__ Place locate(int byte) const {
    const auto [later, column] = length.divide(byte - first_left);
    return byte < first_left ? Place{0, skipped + byte, first_left - byte}
                             : Place{int(later) + 1, column, int(length.value - column)};
  }
};

// Reads runs that start and end on 16 bytes.
struct AlignedReader {
  uint4 value;

  template <class Cursor, class Layout>
  __device__ void start(Cursor from, const Layout&) {
    value = *reinterpret_cast<const uint4*>(from.at);
  }
  __device__ uint4 finish() const { return value; }
};

// Reads runs of any whole number of Units.
template <class Unit>
struct UnitReader {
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

// Where runs have 16 bytes or more, a chunk spans at most two: it reads the aligned words that hold them, and shifts.
// Narrower ones go by Units.
template <class Unit>
struct ShiftingReader {
  uint2 words[2][3] = {};
  int skew[2], split;

  // Reads the words that hold the bytes before the split, or those from it on, of the 16 at `at`.
  template <int kRun>
  __device__ void read(const uint8_t* at) {
    skew[kRun] = uint32_t(uintptr_t(at)) % 8;
    const uint2* first = reinterpret_cast<const uint2*>(at - skew[kRun]);
    const int edge = split + skew[kRun];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (kRun == 0 ? i == 0 || 8 * i < edge : 8 * i + 8 > edge && (i < 2 || skew[1])) words[kRun][i] = first[i];
    }
  }
  template <int kRun>
  __device__ uint32_t shifted(int i) const {
    const auto word = [&](int j) { return j % 2 ? words[kRun][j / 2].y : words[kRun][j / 2].x; };
    const bool later = skew[kRun] & 4;
    return __funnelshift_r(later ? word(i + 1) : word(i), later ? word(i + 2) : word(i + 1), 8 * skew[kRun]);
  }
  template <class Cursor, class Layout>
  __device__ void start(Cursor from, const Layout& layout) {
    if (from.narrow(layout)) {
      UnitReader<Unit> units;
      units.start(from, layout);
      const uint4 all = units.finish();
      words[0][0] = {all.x, all.y}, words[0][1] = {all.z, all.w}, skew[0] = 0, split = 16;
      return;
    }
    split = min(from.left, 16);
    read<0>(from.at);
    if (split == 16) return;
    from.next(layout);
    read<1>(from.at - split);
  }
  __device__ uint4 finish() const {
    uint32_t out[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = shifted<0>(i);
    if (split < 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t second = __funnelshift_lc(0, ~0u, 8 * max(split - 4 * i, 0));
        out[i] = (out[i] & ~second) | (shifted<1>(i) & second);
      }
    }
    return {out[0], out[1], out[2], out[3]};
  }
};

template <class Reader, int kChunks, class Layout>
__global__ void __launch_bounds__(256) copy_kernel(const __grid_constant__ Layout layout) {
  Reader readers[kChunks];
  uint4* targets[kChunks] = {};
  const auto locate = layout.locator(4096 * kChunks);
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    auto [to, bytes, from] = locate(16 * (256 * i + threadIdx.x));
    if (bytes >= 16 && (std::is_same_v<Reader, AlignedReader> || uintptr_t(to) % 16 == 0)) {
      readers[i].start(from, layout);
      targets[i] = reinterpret_cast<uint4*>(to);
    } else if constexpr (!std::is_same_v<Reader, AlignedReader>) {
#pragma unroll 1
      for (int byte = 0; byte < min(bytes, 16); ++byte, --from.left) {
        if (from.left == 0) from.next(layout);
        to[byte] = *from.at++;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (targets[i]) __stwb(targets[i], readers[i].finish());
  }
}

// A thread takes four chunks, or two if it has to shift them. The one other tactic swaps those counts.
inline std::vector<Alternative> copy_tactics() { return {{"swap_chunks"}}; }

// `bits` is the OR of every pointer and run length.
template <class Layout>
void copy_runs(Layout layout, uintptr_t bits, cudaStream_t stream, Alternative swap_chunks = {}) {
  const auto start = [&](auto reader) {
    using Reader = decltype(reader);
    const bool two = (bits % 4 != 0) != bool(swap_chunks);
    const int64_t blocks = layout.plan(4096 * (two ? 2 : 4));
    enqueue(two ? copy_kernel<Reader, 2, Layout> : copy_kernel<Reader, 4, Layout>, {blocks, 256}, stream, layout);
  };
  bits % 16 == 0  ? start(AlignedReader{})
  : bits % 4 == 0 ? start(UnitReader<uint32_t>{})
  : bits % 2 == 0 ? start(ShiftingReader<uint16_t>{})
                  : start(ShiftingReader<uint8_t>{});
}

template <class Source>
struct GatheredRows {
  const uint8_t *in, *zeros;
  uint8_t* out;
  int64_t bytes;
  RunLength length;
  Source source;

  __device__ const uint8_t* start(int64_t row) const {
    const int64_t from = source(row);
    return from < 0 ? zeros : in + from * length.whole.value;
  }
  struct Cursor {
    const uint8_t* at;
    int left;
    const uint8_t* const* entry;
    __device__ void next(const GatheredRows& rows) { at = *++entry, left = rows.length.capped.value; }
    __device__ bool narrow(const GatheredRows& rows) const { return rows.length.capped.value < 16; }
  };

  // A block first works out where its rows come from. With very short rows it takes fewer bytes, so that they fit.
  static constexpr int kRows = 1024;
  __host__ __device__ int span(int block_bytes) const {
    return length.capped.value >= block_bytes / kRows ? block_bytes : length.capped.value * kRows;
  }
  int64_t plan(int block_bytes) const { return ceil_div(bytes, span(block_bytes)); }
  __device__ auto locator(int block_bytes) const {
    __shared__ const uint8_t* table[kRows + 1];
    const int64_t position = blockIdx.x * int64_t(span(block_bytes));
    const Runs runs(length, position, min(position + span(block_bytes), bytes));
    const int last = runs.locate(runs.bytes - 1).run;
    for (int run = threadIdx.x; run <= last; run += 256) table[run] = start(runs.first + run);
    __syncthreads();
    return [=, to = out + position](int byte) -> Chunk<Cursor> {
      const auto [run, column, left] = runs.locate(byte);
      const uint8_t* const* entry = table + min(run, last);
      return {to + byte, runs.bytes - byte, {*entry + column, left, entry}};
    };
  }
};

// out[row] = in[source(row)], or `zeros` where that is negative. `zeros` is aligned.
template <class Source>
void gather_rows(const void* in, void* out, int64_t rows, int64_t row_bytes, Source source, cudaStream_t stream,
                 const void* zeros = nullptr, Alternative swap_chunks = {}) {
  const auto *from = static_cast<const uint8_t*>(in), *padding = static_cast<const uint8_t*>(zeros);
  const GatheredRows<Source> layout{from, padding, static_cast<uint8_t*>(out), rows * row_bytes, row_bytes, source};
  copy_runs(layout, uintptr_t(in) | uintptr_t(out) | row_bytes, stream, swap_chunks);
}

// Returns the last of `items` whose `start` is at or before `position`.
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
