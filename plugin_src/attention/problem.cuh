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
  static constexpr bool kPresent = !std::is_void_v<Value>, kByQuery = kPresent && kPerQuery;

  const Value* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0;
  int period = 1;
  float masked = 0;       // what a boolean that is false adds
  bool in_pairs = false;  // whether two neighbouring keys can be read at once

  ScoreTerm(const Tensor& tensor, float masked) : masked(masked) {
    if (!tensor) return;
    const auto length = [&](int axis) { return tensor.rank >= -axis ? tensor.dim(axis) : 1; };
    const auto stride = [&](int axis) { return length(axis) > 1 ? tensor.count(tensor.rank + axis + 1) : 0; };
    data = tensor.as<const Value>(), period = length(-4);
    batch_stride = stride(-4), head_stride = stride(-3), query_stride = stride(-2);
    if constexpr (kPresent) in_pairs = length(-1) % 2 == 0 && aligned(2 * sizeof(Value), data);
  }
  // Adds to `terms` those of one query and of a lane's keys: the pairs from `key` on, which are 8 apart. Keys from
  // `end` on are not read.
  template <int kCount>
  __device__ void add_to(float (&terms)[kCount], int batch, int head, int query, int key, int end) const {
    if constexpr (kPresent) {
      const Value* row =
          data + batch % period * batch_stride + head * head_stride + (kPerQuery ? query * query_stride : 0);
      if (kPerKey && in_pairs && key / 8 * 8 + 4 * kCount <= end) {
#pragma unroll
        for (int i = 0; i < kCount; i += 2) {
          const auto pair = load<2>(row + key + 4 * i);
          terms[i] += term_of(pair[0]), terms[i + 1] += term_of(pair[1]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) terms[i] += term_of(row[kPerKey ? min(key + i / 2 * 8 + i % 2, end - 1) : 0]);
      }
    }
  }

 private:
  template <class Stored>
  __device__ float term_of(Stored value) const {
    if constexpr (std::is_same_v<Stored, bool>) {
      return value ? 0.f : masked;
    } else {
      // The lowest float16 is what is left of a mask's lowest float32, which swallows the score it is added to.
      return std::is_same_v<Stored, __half> && float(value) == -65504.f ? -FLT_MAX : float(value);
    }
  }
};

// out = softmax(scale * q . k + mask + bias) . v, for each head. With kCosine, q and k are normalised first.
template <class T_, int kDepth_, int kValueDepth_, class Mask, class Bias, bool kCosine_>
struct AttentionProblem {
  using T = T_;
  static constexpr int kDepth = kDepth_, kValueDepth = kValueDepth_;
  static constexpr bool kCosine = kCosine_, kTerms = Mask::kPresent || Bias::kPresent;
  static constexpr bool kTermsByQuery = Mask::kByQuery || Bias::kByQuery;

  Heads<const T> q, k, v;
  Heads<T> out;
  Mask mask;
  Bias bias;
  const float* scales;  // one for each head, all positive
  int batch, heads, queries, keys;
  int group;              // how many neighbouring heads share their keys and values
  bool causal;            // whether query i sees only keys 0 to i
  bool zero_masked_rows;  // or else a query that sees no key gives NaN

  bool wide() const { return q.wide() && k.wide() && v.wide() && out.wide(); }
};

// A tactic is the tile of one kernel. Without `launch`, it stands for the plugin's own choice.
template <class P>
struct AttentionTile {
  int queries = 0;
  int keys = 0;  // only the Hopper kernel has a choice
  void (*launch)(const P&, cudaStream_t) = nullptr;
  double (*cost)(const P&) = nullptr;

  std::string name() const {
    return keys ? "sm90_" + std::to_string(queries) + "x" + std::to_string(keys) : std::to_string(queries) + "_queries";
  }
};

}  // namespace pipeline
