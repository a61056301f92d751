// The ways of combining many values into one. A reducer has a `Value`, its `identity` and a commutative `combine`.
#pragma once

#include <limits>

#include "elementwise/functions.cuh"

namespace pipeline {

template <class T>
struct Sum {
  using Value = T;
  __device__ static T identity() { return 0; }
  __device__ static T combine(T x, T y) { return x + y; }
};

template <class T>
struct Product {
  using Value = T;
  __device__ static T identity() { return 1; }
  __device__ static T combine(T x, T y) { return x * y; }
};

template <class T>
struct Max {
  using Value = T;
  using Limits = std::numeric_limits<T>;
  __device__ static T identity() { return Limits::has_infinity ? T(-Limits::infinity()) : Limits::lowest(); }
  __device__ static T combine(T x, T y) { return larger(x, y); }
};

template <class T>
struct Min {
  using Value = T;
  using Limits = std::numeric_limits<T>;
  __device__ static T identity() { return Limits::has_infinity ? Limits::infinity() : Limits::max(); }
  __device__ static T combine(T x, T y) { return smaller(x, y); }
};

// Finds the largest or the smallest value, with its index. NaN beats every number. Of equals, the first or last wins.
template <class T, bool kLargest, bool kLast>
struct Best {
  struct Value {
    T value;
    Index index;
  };
  // The identity loses to every element, or ties with it and then has the worse index.
  __device__ static Value identity() {
    return {kLargest ? Max<T>::identity() : Min<T>::identity(), kLast ? Index(0) : ~Index(0)};
  }
  __device__ static bool beats(T x, T y) { return (kLargest ? x > y : x < y) || (x != x && y == y); }
  __device__ static Value combine(Value x, Value y) {
    const bool wins_tie = kLast ? x.index > y.index : x.index < y.index;
    return beats(x.value, y.value) || (!beats(y.value, x.value) && wins_tie) ? x : y;
  }
};

// Combines term(0) to term(count - 1) in one thread.
template <class Reducer, class Term>
__device__ typename Reducer::Value combined(Index count, Term term) {
  auto all = Reducer::identity();
  for (Index i = 0; i < count; ++i) all = Reducer::combine(all, term(i));
  return all;
}

}  // namespace pipeline
