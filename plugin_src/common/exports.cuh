// Wraps a kernel source's functions in the C interface of abi.h.
#pragma once

// Overload resolution prefers the source's own functions to these templates.
template <class C>
size_t workspace_size(const C&) {
  return 0;
}
template <class C>
int tactics(const C&) {
  return 0;
}
template <class... None>
std::shared_ptr<void> create(None...) {
  return nullptr;
}

// Returns the number of tactics, and the name of tactic `index` or else nothing. The source gives a count or a list.
template <class Tactics>
static std::pair<int, std::string> plugin_describe_tactics(const Tactics& all, int index) {
  if constexpr (std::is_convertible_v<Tactics, int>) {
    return {int(all), index > 0 && index <= int(all) ? std::to_string(index) : ""};
  } else {
    return {int(all.size()), index > 0 && index <= int(all.size()) ? all[index - 1].name() : ""};
  }
}

template <class Body>
static const char* guarded(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

int plugin_abi_version() { return kAbiVersion; }

const char* plugin_create(void** state) {
  return guarded([&] { *state = new std::shared_ptr<void>(create()); });
}

void plugin_destroy(void* state) { delete static_cast<std::shared_ptr<void>*>(state); }

const char* plugin_workspace_size(const RawCall* call, size_t* bytes) {
  return guarded([&] { *bytes = workspace_size(Call(*call)); });
}

const char* plugin_tactics(const RawCall* call, int32_t* count) {
  return guarded([&] { *count = plugin_describe_tactics(tactics(Call(*call)), 0).first; });
}

const char* plugin_tactic_name(const RawCall* call) {
  static thread_local std::string name;
  if (call->tactic == 0) return "default";
  const char* error = guarded([&] { name = plugin_describe_tactics(tactics(Call(*call)), call->tactic).second; });
  return error || name.empty() ? nullptr : name.c_str();
}

const char* plugin_launch(const RawCall* call) {
  return guarded([&] {
    // An output that aliases an input starts as that input, and the kernel sees one tensor under both names.
    std::vector<Tensor> inputs(call->inputs, call->inputs + call->num_inputs);
    for (const auto [output, input] : std::initializer_list<std::pair<int, int>>{PIPELINE_ALIASES}) {
      const Tensor& result = call->outputs[output];
      const void* source = std::exchange(inputs[input].data, result.data);
      if (source == result.data) continue;
      check(cudaMemcpyAsync(result.data, source, result.bytes(), cudaMemcpyDeviceToDevice, cudaStream_t(call->stream)));
    }
    RawCall aliased = *call;
    aliased.inputs = inputs.data();
    launch(Call(aliased));
    check(cudaGetLastError());
  });
}
