// The last step of a convolution. `Epilogue` is void, or a generated struct with `apply(value, residual)`.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// Applies the epilogue to N neighbouring results, and stores them at offset `at`, which the residual shares.
template <class Epilogue, bool kResidual, class T, int N>
__device__ void finish_and_store(Vec<float, N> values, const T* residual, T* out, int64_t at) {
  if constexpr (!std::is_void_v<Epilogue>) {
    Vec<float, N> residuals{};
    if constexpr (kResidual) residuals = load_floats<N>(residual + at);
#pragma unroll
    for (int e = 0; e < N; ++e) values[e] = Epilogue::apply(values[e], residuals[e]);
  }
  if constexpr (sizeof(T) == 2 && N == 2) {  // which the compiler would store as two halves
    *reinterpret_cast<uint32_t*>(out + at) = pack<T>(values[0], values[1]);
  } else {
    store_global(out + at, convert<T>(values));
  }
}

}  // namespace pipeline
