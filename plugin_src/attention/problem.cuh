// The description of attention over any number of queries and keys, which its kernels share.
#pragma once

#include <cfloat>

#include "common/device.cuh"

namespace pipeline {

// A tensor [batch, tokens, heads, channels], wherever its strides put the first three axes.
template <class T>
struct Heads {
  T* data;
  int64_t batch_stride, token_stride;
  int head_stride;

  __device__ T* at(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
  // Whether every row can be moved in pieces of 16 bytes.
  bool wide() const { return aligned(16, data, token_stride * sizeof(T), head_stride * sizeof(T)); }
};

// A mask or a bias, which is added to the scores. It broadcasts to [batch, heads, queries, keys], and repeats along
// the batch. `Value` is void if there is none. The flags say whether it has the last two axes in full.
template <class Value, bool kPerQuery, bool kPerKey>
struct ScoreTerm {
  static constexpr bool kPresent = !std::is_void_v<Value>;

  const Value* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0;
  int period = 1;
  float masked = 0;  // what a boolean that is false adds

  ScoreTerm(const Tensor& tensor, float masked) : masked(masked) {
    if (!tensor) return;
    const auto length = [&](int axis) { return tensor.rank >= -axis ? tensor.dim(axis) : 1; };
    const auto stride = [&](int axis) { return length(axis) > 1 ? tensor.count(tensor.rank + axis + 1) : 0; };
    data = tensor.as<const Value>(), period = length(-4);
    batch_stride = stride(-4), head_stride = stride(-3), query_stride = stride(-2);
  }
  __device__ const Value* at(int batch, int head, int query, int key) const {
    if constexpr (kPresent) {
      const int64_t matrix = batch % period * batch_stride + head * head_stride;
      return data + matrix + (kPerQuery ? query * query_stride : 0) + (kPerKey ? key : 0);
    } else {
      return nullptr;
    }
  }
  // Adds the term of the key that is `step` after the one at `first`. A key that does not exist is not read.
  __device__ float added(float score, const Value* first, int step, bool exists) const {
    if constexpr (!kPresent) {
      return score;
    } else {
      const Value value = exists ? first[kPerKey ? step : 0] : Value{};
      if constexpr (std::is_same_v<Value, bool>) {
        return value ? score : score + masked;
      } else {
        // The lowest float16 is what is left of a mask's lowest float32, which swallows the score it is added to.
        return score + (std::is_same_v<Value, __half> && float(value) == -65504.f ? -FLT_MAX : float(value));
      }
    }
  }
};

// out = softmax(scale * q . k + mask + bias) . v, for each head. With kCosine, q and k are normalised first.
template <class T_, int kDepth_, int kValueDepth_, class Mask, class Bias, bool kCosine_>
struct AttentionProblem {
  using T = T_;
  static constexpr int kDepth = kDepth_, kValueDepth = kValueDepth_;
  static constexpr bool kCosine = kCosine_, kTerms = Mask::kPresent || Bias::kPresent;

  Heads<const T> q, k, v;
  Heads<T> out;
  Mask mask;
  Bias bias;
  const float* scales;  // one for each head, all positive
  int batch, heads, queries, keys;
  int group;              // how many neighbouring heads share their keys and values
  bool causal;            // whether query i sees only keys 0 to i
  bool zero_masked_rows;  // or else a query that sees no key gives NaN
};

}  // namespace pipeline
