// The library that lets TensorRT run a bundle's kernels with no Python: its creators, and the ways that it is loaded.
//
// Triton and `trtexec --staticPlugins` only `dlopen` it, so it registers itself then. `IPluginRegistry::loadLibrary`
// asks `getCreators`. It links to no TensorRT library, so that it serves the full, lean and dispatch runtimes alike.
#include "tensorrt/layer.h"

namespace pipeline {
namespace {

class Creator final : public trt::IPluginCreatorV3One {
 public:
  explicit Creator(const char* version) : version_(version) {}

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return version_; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  const trt::PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }

  trt::IPluginV3* createPlugin(const char* name, const trt::PluginFieldCollection* fields,
                               trt::TensorRTPhase) noexcept override {
    return guarded<Layer*>(name ? name : kName, nullptr, [&] {
      for (int32_t index = 0; fields && index < fields->nbFields; ++index) {
        const trt::PluginField& field = fields->fields[index];
        if (!field.name || !field.data || std::strcmp(field.name, kField) != 0) continue;
        const char* text = static_cast<const char*>(field.data);
        return new Layer(std::make_shared<Description>(std::string(text, strnlen(text, field.length))));
      }
      throw std::runtime_error("the layer has no description");
    });
  }

 private:
  const char* const version_;
  const trt::PluginField field_{kField, nullptr, trt::PluginFieldType::kCHAR, 0};
  const trt::PluginFieldCollection fields_{1, &field_};
};

// Never destroyed, as a registry may outlive this library's statics.
trt::IPluginCreatorInterface* const creators[] = {new Creator(kVersion), new Creator(kFirstVersion)};

// Those of the runtimes in this process or, under LD_PRELOAD, of the first that can be loaded. Each library's name
// holds its major version, within which TensorRT's interfaces stay the same.
std::vector<trt::IPluginRegistry*> global_registries() {
  const std::string suffix = ".so." + std::to_string(NV_TENSORRT_MAJOR);
  std::vector<trt::IPluginRegistry*> found;
  for (const bool loaded : {true, false}) {
    for (const char* runtime : {"libnvinfer", "libnvinfer_lean", "libnvinfer_dispatch"}) {
      if (!loaded && !found.empty()) return found;
      void* handle = dlopen((runtime + suffix).c_str(), RTLD_LAZY | (loaded ? RTLD_NOLOAD : 0));
      void* getter = handle ? dlsym(handle, "getPluginRegistry") : nullptr;
      if (auto* registry = getter ? reinterpret_cast<decltype(&getPluginRegistry)>(getter)() : nullptr)
        found.push_back(registry);
    }
  }
  if (found.empty()) throw std::runtime_error("libnvinfer" + suffix + ", which it was compiled for, cannot be loaded");
  return found;
}

// Another copy of this library keeps its place for the versions that it has, and finds this one's kernels. The Python
// adapter would not find them, so it gives way; the layers that it has already made go on working.
bool register_creators() {
  for (trt::IPluginRegistry* registry : global_registries()) {
    for (trt::IPluginCreatorInterface* creator : creators) {
      const char* version = static_cast<Creator*>(creator)->getPluginVersion();
      trt::IPluginCreatorInterface* rival = registry->getCreator(kName, version, kNamespace);
      if (rival && rival->getAPILanguage() == trt::APILanguage::kCPP) continue;
      if (rival) registry->deregisterCreator(*rival);
      if (!registry->registerCreator(*creator, kNamespace)) throw std::runtime_error("TensorRT refused its creator");
    }
  }
  return true;
}

// `loadLibrary` fails if the creator is registered already, which loading has just seen to.
bool make_way() {
  for (trt::IPluginRegistry* registry : global_registries())
    if (auto* registered = registry->getCreator(kName, kVersion, kNamespace)) registry->deregisterCreator(*registered);
  return true;
}

// Found at once, before the process can change its working directory.
const std::string folder = guarded("cannot find the adapter's folder", std::string(), [] {
  Dl_info self;
  if (!dladdr(&creators, &self)) throw std::runtime_error("dladdr failed");
  return std::filesystem::absolute(self.dli_fname).parent_path().string();
});

const bool registered = guarded("cannot register the adapter", false, register_creators, nullptr);

// `loadLibrary` calls `setLoggerFinder`, then `getCreators`. `deregisterLibrary` calls only the second.
std::atomic<bool> in_load_library;

}  // namespace
}  // namespace pipeline

#pragma GCC visibility push(default)
extern "C" {

const char* trt_pipeline_folder() { return pipeline::folder.c_str(); }

const char* trt_pipeline_take_failure() { return pipeline::failures.take(); }

void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  pipeline::logger_finder = finder;
  pipeline::in_load_library = finder != nullptr;
}

// Only the current version is handed over. Given both, TensorRT 11.4's `deregisterLibrary` leaves one half removed, and
// the registry is corrupted later. The first version stays in the global registry, which the others search.
nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  using namespace pipeline;
  if (in_load_library.exchange(false)) guarded("cannot hand the creator over", false, make_way, nullptr);
  count = 1;
  return creators;
}
}
#pragma GCC visibility pop
