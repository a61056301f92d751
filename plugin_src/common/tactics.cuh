// Named tactics. A kernel's `tactics(const Call&)` returns a std::vector of any struct that says what to launch and has
// a `name()`. A value-initialised one must stand for the kernel's own choice, which is tactic 0.
#pragma once

#include "common/plugin.cuh"

namespace pipeline {

// The tactic of a kernel that has one alternative to its own choice. It is true if the alternative is selected.
struct Alternative {
  const char* label = nullptr;
  std::string name() const { return label; }
  explicit operator bool() const { return label; }
};

// Returns the entry of `tactics(call)` that `call.tactic` selects, counting from 1. A tactic that was tuned at another
// shape may be past the end of this call's list, and then the kernel makes its own choice.
template <class Call>
auto selected_tactic(const Call& call) {
  using Tactic = typename decltype(tactics(call))::value_type;
  if (call.tactic <= 0) return Tactic{};
  const auto all = tactics(call);
  return size_t(call.tactic) <= all.size() ? all[call.tactic - 1] : Tactic{};
}

}  // namespace pipeline
