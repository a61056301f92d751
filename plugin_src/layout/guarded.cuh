// Loads that give zeros outside a tensor, and that stay independent of one another.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// Holds N elements as whole words. A select between vectors of 16-bit elements is compiled to one merge for each
// element, and the first of those waits for the load.
template <class T, int N>
struct Guarded {
  using Word = std::conditional_t<sizeof(T) * N % 4 == 0, uint32_t, uint16_t>;
  static constexpr int kWords = sizeof(T) * N / sizeof(Word);
  Vec<Word, kWords> words{};

  Guarded() = default;
  __device__ Guarded(const T* from, bool inside) {
    if (inside) words = load<kWords>(reinterpret_cast<const Word*>(from));
  }
  __device__ Vec<float, N> floats() const {
    auto copy = words;
    if constexpr (sizeof(Word) == 4) {
#pragma unroll
      for (uint32_t& word : copy.at) asm("" : "+r"(word));  // keeps the split after the select
    }
    return convert<float>(reinterpret_cast<const Vec<T, N>&>(copy));
  }
};

}  // namespace pipeline
