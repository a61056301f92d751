// A library with the plugins' C interface that prints each launch, so that the two adapters can be compared.
// Its attributes are three int64s, of which the first can ask for a failure.
#include <cstdio>
#include <cstdlib>

#include "common/abi.h"

using namespace pipeline;

enum Failure { kLaunch = -1, kWorkspace = -2, kTactics = -3, kCrash = -4 };

static bool asked(const RawCall* call, Failure failure) { return *static_cast<const int64_t*>(call->attrs) == failure; }

int plugin_abi_version() { return kAbiVersion; }

const char* plugin_create(void** state) { return *state = new int(7), nullptr; }

void plugin_destroy(void* state) { delete static_cast<int*>(state); }

// Like the fused kernels: left to choose, it takes the tactic that needs workspace only for small inputs.
const char* plugin_workspace_size(const RawCall* call, size_t* bytes) {
  if (asked(call, kWorkspace)) return "the probe cannot size its workspace";
  if (asked(call, kCrash)) std::abort();
  const int64_t rows = call->inputs[0].dim(0);
  *bytes = call->tactic == 1 || (call->tactic == 0 && rows < 20) ? 100 * rows : 0;
  return nullptr;
}

const char* plugin_tactics(const RawCall* call, int32_t* count) {
  *count = 2;
  return asked(call, kTactics) ? "the probe cannot list its tactics" : nullptr;
}

const char* plugin_launch(const RawCall* call) {
  const auto* attrs = static_cast<const int64_t*>(call->attrs);
  if (asked(call, kLaunch)) return "the probe was told to fail";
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
