// Finds and loads the kernel libraries that layers name, and calls them through the C interface of abi.h.
//
// A kernel library's name holds a digest of its content, so any file of that name will do. A server loads one copy of
// the adapter for each model, of which only one is registered, so that one looks beside all of them.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/abi.h"

namespace pipeline {

struct KernelLibrary {
  decltype(&plugin_create) create;
  decltype(&plugin_destroy) destroy;
  decltype(&plugin_workspace_size) workspace_size;
  decltype(&plugin_tactics) tactics;
  decltype(&plugin_launch) launch;
};

inline std::vector<std::filesystem::path> loaded_libraries() {
  std::vector<std::filesystem::path> paths;
  const auto add = [](dl_phdr_info* info, size_t, void* list) {
    static_cast<decltype(paths)*>(list)->emplace_back(info->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add, &paths);
  return paths;
}

inline void* open_kernel_library(const std::string& name) {
  std::vector<std::filesystem::path> folders;
  for (const auto& path : loaded_libraries()) {
    void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) continue;
    if (path.filename() == name) return handle;
    if (void* folder = dlsym(handle, "trt_pipeline_folder"))
      folders.push_back(reinterpret_cast<const char* (*)()>(folder)());
    dlclose(handle);
  }
  std::string searched;
  for (const auto& folder : folders) {
    searched += " " + folder.string();
    if (!std::filesystem::exists(folder / name)) continue;
    if (void* handle = dlopen((folder / name).c_str(), RTLD_NOW | RTLD_LOCAL)) return handle;
    throw std::runtime_error("cannot load " + name + ": " + dlerror() +
                             ". If one of CUDA 13's libraries is missing, add its folder to LD_LIBRARY_PATH");
  }
  throw std::runtime_error("cannot find " + name + ". Load the adapter from this bundle's plugins folder; looked in" +
                           searched);
}

// Libraries stay loaded.
inline const KernelLibrary& kernel_library(const std::string& name) {
  static std::mutex mutex;
  static std::map<std::string, KernelLibrary>& libraries = *new std::map<std::string, KernelLibrary>;
  const std::lock_guard lock(mutex);
  if (const auto found = libraries.find(name); found != libraries.end()) return found->second;
  void* handle = open_kernel_library(name);
  const std::runtime_error foreign(name + " was built by another release. Rebuild the bundle");
  const auto bind = [&](auto& function, const char* symbol) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(handle, symbol));
    if (!function) throw foreign;
  };
  decltype(&plugin_abi_version) version;
  bind(version, "plugin_abi_version");
  if (version() != kAbiVersion) throw foreign;
  KernelLibrary library;
  bind(library.create, "plugin_create");
  bind(library.destroy, "plugin_destroy");
  bind(library.workspace_size, "plugin_workspace_size");
  bind(library.tactics, "plugin_tactics");
  bind(library.launch, "plugin_launch");
  return libraries[name] = library;
}

// One layer's instance of a library, in one execution context.
class Kernel {
 public:
  explicit Kernel(const KernelLibrary& library) : library_(library) { check(library.create(&state_)); }
  Kernel(const Kernel&) = delete;
  ~Kernel() { library_.destroy(state_); }

  size_t workspace_size(RawCall call) const {
    size_t bytes = 0;
    call.state = state_;
    check(library_.workspace_size(&call, &bytes));
    return bytes;
  }
  // The highest tactic that the call can run with.
  int32_t last_tactic(RawCall call) const {
    int32_t count = 0;
    call.state = state_;
    check(library_.tactics(&call, &count));
    return count;
  }
  void launch(RawCall call) const {
    call.state = state_;
    check(library_.launch(&call));
  }

 private:
  static void check(const char* message) {
    if (message) throw std::runtime_error(message);
  }

  const KernelLibrary& library_;
  void* state_ = nullptr;
};

}  // namespace pipeline
