// A library with the plugins' C interface that prints each launch, so that the two adapters can be compared.
// Its attributes are three int64s.
#include <cstdio>

#include "common/abi.h"

using namespace pipeline;

int plugin_abi_version() { return kAbiVersion; }

const char* plugin_create(void** state) { return *state = new int(7), nullptr; }

void plugin_destroy(void* state) { delete static_cast<int*>(state); }

// Like the fused kernels: left to choose, it takes the tactic that needs workspace only for small inputs.
const char* plugin_workspace_size(const RawCall* call, size_t* bytes) {
  const int64_t rows = call->inputs[0].dim(0);
  *bytes = call->tactic == 1 || (call->tactic == 0 && rows < 20) ? 100 * rows : 0;
  return nullptr;
}

const char* plugin_tactics(const RawCall*, int32_t* count) { return *count = 2, nullptr; }

const char* plugin_launch(const RawCall* call) {
  const auto* attrs = static_cast<const int64_t*>(call->attrs);
  if (attrs[0] < 0) return "the probe was told to fail";
  std::printf("launch state %d tactic %d workspace %ld stream %ld attrs %ld %ld %ld", *static_cast<int*>(call->state),
              call->tactic, long(call->workspace), long(call->stream), attrs[0], attrs[1], attrs[2]);
  for (int index = 0; index < call->num_inputs + call->num_outputs; ++index) {
    const Tensor& tensor = index < call->num_inputs ? call->inputs[index] : call->outputs[index - call->num_inputs];
    std::printf(" | at %ld", long(tensor.data));
    if (tensor) std::printf(" dtype %d format %d shape", int(tensor.dtype), int(tensor.format));
    for (int axis = 0; axis < tensor.rank; ++axis) std::printf(" %ld", tensor.shape[axis]);
  }
  std::printf("\n");
  std::fflush(stdout);
  return nullptr;
}
