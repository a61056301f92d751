// What every kernel source can use. The compiler puts this file first, then the plugin's constants and its `Attrs`
// struct, then the kernel source, then exports.cuh. The source defines
//
//   void launch(const Call& call);
//
// and, if it needs them, `size_t workspace_size(const Call&)`, `int tactics(const Call&)` and
// `std::shared_ptr<void> create()`. In place of a count, `tactics` can return a list with names: see tactics.cuh.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/abi.h"

namespace pipeline {

// List and string attributes hold their values inline, so `Attrs` can be passed to a kernel as it is.
template <class T, int kCapacity>
struct List {
  int32_t size;
  T items[kCapacity];

  __host__ __device__ const T& operator[](int index) const { return items[index]; }
  __host__ __device__ const T* begin() const { return items; }
  __host__ __device__ const T* end() const { return items + size; }
};

template <int kCapacity>
struct String {
  char text[kCapacity];  // UTF-8, ending in a zero

  __host__ __device__ bool operator==(const char* other) const {
    int i = 0;
    while (text[i] && text[i] == other[i]) ++i;
    return text[i] == other[i];
  }
  __host__ __device__ bool operator!=(const char* other) const { return !(*this == other); }
};

template <class Attrs>
struct CallOf : RawCall {
  Attrs attrs;
  cudaStream_t stream;

  explicit CallOf(const RawCall& raw)
      : RawCall(raw), attrs(*static_cast<const Attrs*>(raw.attrs)), stream(static_cast<cudaStream_t>(raw.stream)) {}
  // Returns the state that `create` made.
  template <class State>
  State& created() const {
    return *static_cast<State*>(static_cast<std::shared_ptr<void>*>(state)->get());
  }
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

inline void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
__host__ __device__ constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Whether every pointer and byte count is a multiple of `bytes`.
template <class... Values>
bool aligned(size_t bytes, Values... values) {
  return (((uintptr_t)values % bytes == 0) && ...);
}

// Hands out pieces of a launch's workspace. Run over a null one, it finds the size that is needed.
struct Workspace {
  void* base;
  size_t used = 0;

  explicit Workspace(void* base) : base(base) {}
  template <class T>
  T* take(size_t count) {
    return reinterpret_cast<T*>(uintptr_t(base) + std::exchange(used, used + round_up(count * sizeof(T), 256)));
  }
};

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int sm_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

inline int compute_major() { return device_attribute(cudaDevAttrComputeCapabilityMajor); }

}  // namespace pipeline

using namespace pipeline;
