// The C interface that every plugin library exports. pipeline/runtime/plugins.py mirrors it.
// A function returns null on success, or else a message. Returned text lasts until the thread's next call.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pipeline {

constexpr int kAbiVersion = 1;
constexpr int kMaxRank = 8;

enum class DType : int32_t { float32, float16, bfloat16, int8, int32, int64, uint8, boolean };
enum class Format : int32_t { LINEAR, CHW2, CHW4, CHW32, HWC8, HWC16, DHWC8 };

// An optional input that was left out has rank -1 and null data.
struct Tensor {
  void* data;
  DType dtype;
  Format format;
  int32_t rank;
  int64_t shape[kMaxRank];

  explicit operator bool() const { return rank >= 0; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  // A negative axis counts from the end.
  int64_t dim(int axis) const { return shape[axis < 0 ? axis + rank : axis]; }
  // The product of the axes from `first` up to, but not including, `last`.
  int64_t count(int first = 0, int last = kMaxRank) const {
    int64_t product = 1;
    for (int axis = first; axis < last && axis < rank; ++axis) product *= shape[axis];
    return product;
  }
  int64_t rows() const { return count(0, rank - 1); }
  int64_t element_size() const {
    constexpr int sizes[] = {4, 2, 2, 1, 4, 8, 1, 1};
    return sizes[int(dtype)];
  }
  // The size includes the padding of the format.
  int64_t bytes() const {
    constexpr int multiples[] = {1, 2, 4, 32, 8, 16, 8};
    const int64_t multiple = multiples[int(format)],
                  channels = multiple == 1 ? 1 : dim(format == Format::DHWC8 ? -4 : -3);
    return count() / channels * ((channels + multiple - 1) / multiple * multiple) * element_size();
  }
};

struct RawCall {
  void* state;
  const void* attrs;
  const Tensor* inputs;
  const Tensor* outputs;
  int32_t num_inputs;
  int32_t num_outputs;
  void* workspace;
  void* stream;
  int32_t tactic;  // 0 lets the kernel choose
};

}  // namespace pipeline

#pragma GCC visibility push(default)
extern "C" {
int plugin_abi_version();
const char* plugin_create(void** state);
void plugin_destroy(void* state);
// The next three see types and shapes, but no data pointers.
const char* plugin_workspace_size(const pipeline::RawCall* call, size_t* bytes);
// Tactics 1 to `count` are the alternatives that this call can run with.
const char* plugin_tactics(const pipeline::RawCall* call, int32_t* count);
// Returns the name of `call->tactic`, which is unique among the call's tactics, or null if there is no such tactic.
// Tactic 0 is "default", and a kernel that only counts its tactics has them named by number. This export is optional.
const char* plugin_tactic_name(const pipeline::RawCall* call);
// A launch never allocates or synchronises, so it can be captured in a CUDA graph.
const char* plugin_launch(const pipeline::RawCall* call);
}
#pragma GCC visibility pop
