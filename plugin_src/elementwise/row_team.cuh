// The threads that share one row of a reduction.
//
// A block holds `across` neighbouring rows side by side, with `sharers` threads for each, so that its loads are
// contiguous whichever axis is reduced. If there are too few rows to fill the GPU, each is cut into `parts` for as many
// blocks. The kernel is then launched once for each reduction, which leaves its parts' results in the workspace, and
// once more to write the result.
#pragma once

#include <cstring>

#include "elementwise/team_place.cuh"

namespace pipeline {

constexpr int kRowThreads = 256;

// This has room for any reducer's value.
struct alignas(16) Partial {
  uint32_t words[4];

  template <class Value>
  __device__ static Partial of(Value value) {
    static_assert(sizeof(Value) <= sizeof(Partial));
    Partial partial{};
    memcpy(partial.words, &value, sizeof value);
    return partial;
  }
  template <class Value>
  __device__ Value as() const {
    const Partial whole = *this;  // memcpy alone would load it byte by byte
    Value value;
    memcpy(&value, whole.words, sizeof value);
    return value;
  }
};

struct RowPlan {
  Index rows;
  int across, sharers;
  Div32 parts;
  int phase;          // with several parts, the reduction that this launch computes
  bool writes;        // whether this launch writes the result
  Partial* partials;  // [reduction, row, part]
};

struct RowTeam {
  const RowPlan& plan;
  Partial* shared;
  Index row;  // may be past the last row, as every thread must reach the barriers
  int part, share;

  __device__ RowTeam(const RowPlan& plan, Partial* shared) : plan(plan), shared(shared) {
    const TeamPlace<kRowThreads> place(plan.across, plan.sharers);
    const auto [group, own_part] = plan.parts.divide(blockIdx.x);
    row = Index(group) * place.lines + place.line, part = own_part, share = place.share;
  }

  // A thread takes every `stride`th vector of a row, from `start` on.
  __device__ Index start() const { return part * plan.sharers + share; }
  __device__ Index stride() const { return plan.parts.value * plan.sharers; }

  // Calls `body` with the first index of each of this thread's vectors of N elements.
  template <int N, class Body>
  __device__ void write(Index length, Body body) const {
    if (!plan.writes || row >= plan.rows) return;
#pragma unroll 1
    for (Index first = start() * N; first < length; first += stride() * N) body(first);
  }

  // Adds kCount vectors of terms to `all`. No branch lies between their loads, so these are all in flight together.
  // Unless kWhole, the later ones may be past the end of the row.
  template <class Reducer, int N, int kCount, bool kWhole, class Value, class Terms>
  __device__ void add_terms(Value& all, Index& first, Index length, Terms terms) const {
    const Index step = stride() * N;
    Vec<Value, N> values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = terms(kWhole || first + i * step < length ? first + i * step : first);
#pragma unroll
    for (int i = 0; i < kCount * N; ++i) {
      if (kWhole || first + i / N * step < length) all = Reducer::combine(all, values[i / N][i % N]);
    }
    first += kCount * step;
  }

  // Returns the reduction over the row to every thread of the team. `terms` returns N terms at a time.
  template <class Reducer, int N, class Terms>
  __device__ typename Reducer::Value reduce(int number, Index length, Terms terms) const {
    using Value = typename Reducer::Value;
    Value all = Reducer::identity();
    const int parts = plan.parts.value;
    const bool cut = parts > 1, real = row < plan.rows;
    if (cut && number > plan.phase) return all;
    Partial* partials = plan.partials + (cut ? (number * plan.rows + row) * parts : 0);
    if (real && cut && number < plan.phase) {
      for (int i = share; i < parts; i += plan.sharers) all = Reducer::combine(all, partials[i].as<Value>());
    } else if (real) {
      constexpr int kMany = N == 1 ? 12 : 4, kFew = N == 1 ? 4 : 2;
      Index first = start() * N;
#pragma unroll 1
      while (first + (kMany - 1) * stride() * N < length) add_terms<Reducer, N, kMany, true>(all, first, length, terms);
#pragma unroll 1
      while (first < length) add_terms<Reducer, N, kFew, false>(all, first, length, terms);
    }
    all = exchange<Reducer>(all);
    if (real && cut && number == plan.phase && share == 0) partials[part] = Partial::of(all);
    return all;
  }

  // Combines the values of the team's threads: by shuffles within a warp, and then through shared memory.
  template <class Reducer, class Value>
  __device__ Value exchange(Value value) const {
    const int size = plan.across * plan.sharers;
    for (int step = plan.across; step < size && step < 32; step *= 2) {
      Partial other = Partial::of(value);
#pragma unroll
      for (int i = 0; i < ceil_div(int(sizeof value), 4); ++i)
        other.words[i] = __shfl_xor_sync(~0u, other.words[i], step);
      value = Reducer::combine(value, other.as<Value>());
    }
    if (size <= 32) return value;
    __syncthreads();
    shared[threadIdx.x] = Partial::of(value);
    __syncthreads();
    const Partial* first = shared + (threadIdx.x & -size) + threadIdx.x % 32;
    value = first->as<Value>();
    for (int i = 32; i < size; i += 32) value = Reducer::combine(value, first[i].as<Value>());
    return value;
  }
};

}  // namespace pipeline
