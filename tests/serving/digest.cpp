// A kernel library for the host whose outputs are a digest of all that a launch is given, except where it lies. So two
// launchers get the same bits only if they pass the same data, attributes, types, shapes, tactics and stream to every
// step. Its attributes are two int64s. The first is 1 if the first output may be the first input, and -1 to ask for a
// failure.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "common/abi.h"

using namespace pipeline;

static size_t workspace_bytes(const RawCall* call) { return call->tactic == 2 ? 0 : 300 * call->outputs[0].count(); }

int plugin_abi_version() { return kAbiVersion; }

const char* plugin_create(void** state) { return *state = new uint64_t(14695981039346656037u), nullptr; }

void plugin_destroy(void* state) { delete static_cast<uint64_t*>(state); }

const char* plugin_workspace_size(const RawCall* call, size_t* bytes) {
  return *bytes = workspace_bytes(call), nullptr;
}

const char* plugin_tactics(const RawCall*, int32_t* count) { return *count = 2, nullptr; }

#ifndef NUMBERED
// A tactic's number depends on the shape, so only its name identifies it.
const char* plugin_tactic_name(const RawCall* call) {
  return (call->tactic + call->outputs[0].count()) % 2 ? "a" : "b";
}
#endif

const char* plugin_launch(const RawCall* call) {
  const int64_t mode = *static_cast<const int64_t*>(call->attrs);
  if (mode == -1) return "it was told to fail";
  uint64_t digest = *static_cast<uint64_t*>(call->state);
  const auto add = [&](const void* data, size_t bytes) {
    for (size_t at = 0; at < bytes; ++at) digest = (digest ^ static_cast<const uint8_t*>(data)[at]) * 1099511628211u;
  };
  add(call->attrs, 16), add(&call->tactic, 4), add(&call->num_inputs, 4), add(&call->stream, 8);

  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  const auto claim = [&](const void* data, size_t bytes, bool checked) {
    const uintptr_t start = uintptr_t(data), end = start + bytes;
    for (const auto& [first, last] : spans)
      if (checked && std::max(start, first) < std::min(end, last)) return false;
    spans.emplace_back(start, end);
    return start % 256 == 0;
  };
  for (int index = 0; index < call->num_inputs + call->num_outputs; ++index) {
    const bool input = index < call->num_inputs;
    const Tensor& tensor = input ? call->inputs[index] : call->outputs[index - call->num_inputs];
    add(&tensor.rank, 4);
    if (!tensor) continue;
    add(&tensor.dtype, 4), add(&tensor.format, 4), add(tensor.shape, 8 * tensor.rank);
    if (input) add(tensor.data, tensor.bytes());
    const bool in_place = mode == 1 && index == call->num_inputs && tensor.data == call->inputs[0].data;
    if (!claim(tensor.data, tensor.bytes(), !input && !in_place)) return "a tensor overlaps another, or is misaligned";
  }
  if (!claim(call->workspace, workspace_bytes(call), true)) return "the workspace overlaps a tensor, or is misaligned";

  std::memset(call->workspace, 0xAB, workspace_bytes(call));
  for (int index = 0; index < call->num_outputs; ++index) {
    const Tensor& output = call->outputs[index];
    std::vector<uint8_t> bytes(output.bytes());
    for (uint8_t& byte : bytes) add("", 1), byte = digest >> 40;
    std::copy(bytes.begin(), bytes.end(), output.as<uint8_t>());
    if (output.dtype == DType::int64 && output.count()) *output.as<int64_t>() = int64_t((digest >> 40) % 12) - 2;
  }
  return nullptr;
}
