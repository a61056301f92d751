// The threads that share one row of a reduction.
//
// A block holds `across` neighbouring rows side by side, with `sharers` threads for each, so that its loads are
// contiguous whichever axis is reduced. If there are too few rows to fill the GPU, each is cut into `parts` for as many
// blocks. The kernel is then launched once for each reduction, which leaves its parts' results in the workspace, and
// once more to write the result.
#pragma once

#include <cstring>

#include "common/device.cuh"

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
  int across, sharers, parts;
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
    const int size = plan.across * plan.sharers;
    const Index group = Index(blockIdx.x / plan.parts) * (kRowThreads / size) + threadIdx.x / size;
    row = group * plan.across + threadIdx.x % plan.across;
    part = blockIdx.x % plan.parts, share = threadIdx.x % size / plan.across;
  }

  // Calls `body` with the first index of each of this thread's vectors of N elements, kTogether calls at a time.
  template <int N, int kTogether, class Body>
  __device__ void for_each(Index length, Body body) const {
    const Index step = Index(plan.parts) * plan.sharers * N;
#pragma unroll kTogether
    for (Index first = Index(part * plan.sharers + share) * N; first < length; first += step) body(first);
  }

  template <int N, class Body>
  __device__ void write(Index length, Body body) const {
    if (plan.writes && row < plan.rows) for_each<N, 1>(length, body);
  }

  // Returns the reduction over the row to every thread of the team. `terms` returns N terms at a time.
  template <class Reducer, int N, class Terms>
  __device__ typename Reducer::Value reduce(int number, Index length, Terms terms) const {
    using Value = typename Reducer::Value;
    Value all = Reducer::identity();
    const bool cut = plan.parts > 1, real = row < plan.rows;
    if (cut && number > plan.phase) return all;
    Partial* partials = plan.partials + (cut ? (number * plan.rows + row) * plan.parts : 0);
    if (real && cut && number < plan.phase) {
      for (int i = share; i < plan.parts; i += plan.sharers) all = Reducer::combine(all, partials[i].as<Value>());
    } else if (real) {
      for_each<N, N == 1 ? 8 : 2>(length, [&](Index first) {
        const Vec<Value, N> values = terms(first);
#pragma unroll
        for (int lane = 0; lane < N; ++lane) all = Reducer::combine(all, values[lane]);
      });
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
    const Partial* first = shared + threadIdx.x / size * size + threadIdx.x % 32;
    value = first->as<Value>();
    for (int i = 32; i < size; i += 32) value = Reducer::combine(value, first[i].as<Value>());
    return value;
  }
};

}  // namespace pipeline
