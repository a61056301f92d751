// A program with no Python that loads the C++ adapter into a real TensorRT runtime, and calls a layer in the order
// that TensorRT does. The lean runtime cannot build an engine, so this plays the builder's part. Its arguments are
// steps; it prints what it finds, and exits with 1 at the first failure.
#include <NvInferRuntime.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;

#define EXPECT(condition) \
  if (!(condition)) std::cout << std::flush, std::cerr << "failed: " #condition "\n", _exit(1)

struct Constant final : IDimensionExpr, apiv::VDimensionExpr {
  int64_t value;
  explicit Constant(int64_t value) : value(value) { mImpl = this; }
  bool isConstant() const override { return true; }
  int64_t getConstantValue() const override { return value; }
  bool isSizeTensor() const override { return false; }
};

int64_t value_of(const IDimensionExpr* expression) { return expression->getConstantValue(); }

struct Folder final : IExprBuilder, apiv::VExprBuilder {
  std::deque<Constant> made;
  Folder() { mImpl = this; }
  const IDimensionExpr* constant(int64_t value) override { return &made.emplace_back(value); }
  const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& x, const IDimensionExpr& y) override {
    const int64_t a = value_of(&x), b = value_of(&y);
    if (op == DimensionOperation::kSUM) return constant(a + b);
    if (op == DimensionOperation::kPROD) return constant(a * b);
    if (op == DimensionOperation::kMIN) return constant(std::min(a, b));
    if (op == DimensionOperation::kMAX) return constant(std::max(a, b));
    EXPECT(op == DimensionOperation::kFLOOR_DIV);
    return constant(std::floor(double(a) / b));
  }
  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&, const IDimensionExpr&) override {
    return nullptr;
  }
};

struct Logger : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kERROR) std::cerr << "logged: " << message << "\n";
  }
};

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// On the GPU, with a band after it that must stay as it is. Without one, a number that a probe prints.
struct Buffer {
  static constexpr size_t kGuard = 4096;
  static inline bool on_gpu = false;
  size_t bytes;
  char* pointer;

  Buffer(size_t bytes, uintptr_t number, const std::string& content = "") : bytes(bytes), pointer((char*)number) {
    if (!on_gpu) return;
    EXPECT(cudaMalloc((void**)&pointer, bytes + kGuard) == cudaSuccess);
    EXPECT(cudaMemset(pointer, 0xFF, bytes + kGuard) == cudaSuccess);
    EXPECT(cudaMemcpy(pointer, content.data(), content.size(), cudaMemcpyHostToDevice) == cudaSuccess);
    EXPECT(cudaDeviceSynchronize() == cudaSuccess);
  }
  std::string read() const {
    std::string content(bytes + kGuard, 0);
    EXPECT(cudaMemcpy(content.data(), pointer, content.size(), cudaMemcpyDeviceToHost) == cudaSuccess);
    EXPECT(content.find_first_not_of('\xFF', bytes) == std::string::npos);
    return content.substr(0, bytes);
  }
};

template <class Capability>
Capability& capability(IPluginV3& plugin, PluginCapabilityType type, const std::string& kind) {
  IPluginCapability* found = plugin.getCapabilityInterface(type);
  EXPECT(found && found->getInterfaceInfo().kind == kind);
  return *static_cast<Capability*>(found);
}

IPluginV3OneRuntime& runtime_of(IPluginV3& plugin) {
  return capability<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME, "PLUGIN_V3ONE_RUNTIME");
}

// `folder` has `description`; `version`; `shapes`, with each input's min, opt, max and actual shape; and `in0` and so
// on.
void run_layer(IPluginRegistry& registry, const std::string& folder) {
  const std::string text = read_file(folder + "/description"), version = read_file(folder + "/version");
  IPluginCreatorInterface* found = registry.getCreator("PipelinePlugin", version.c_str(), "trt_pipeline");
  EXPECT(found && found->getInterfaceInfo().kind == std::string("PLUGIN CREATOR_V3ONE"));
  auto& creator = *static_cast<IPluginCreatorV3One*>(found);
  const PluginField field(creator.getFieldNames()->fields[0].name, text.data(), PluginFieldType::kCHAR, text.size());
  const PluginFieldCollection fields{1, &field};
  std::unique_ptr<IPluginV3> plugin(creator.createPlugin("layer", &fields, TensorRTPhase::kBUILD));
  EXPECT(plugin);
  plugin.reset(plugin->clone());
  auto& core = capability<IPluginV3OneCore>(*plugin, PluginCapabilityType::kCORE, "PLUGIN_V3ONE_CORE");
  auto& build = capability<IPluginV3OneBuild>(*plugin, PluginCapabilityType::kBUILD, "PLUGIN_V3ONE_BUILD");
  std::cout << "plugin " << core.getPluginNamespace() << " " << core.getPluginName() << " " << core.getPluginVersion();

  std::ifstream shapes(folder + "/shapes");
  int inputs;
  shapes >> inputs;
  const int outputs = build.getNbOutputs();
  std::vector<DynamicPluginTensorDesc> ranged(inputs + outputs);
  std::vector<DimsExprs> symbolic(inputs + outputs);
  Folder builder;
  for (int i = 0; i < inputs; ++i) {
    for (Dims* dims : {&ranged[i].min, &ranged[i].opt, &ranged[i].max, &ranged[i].desc.dims}) {
      shapes >> dims->nbDims;
      for (int axis = 0; axis < dims->nbDims; ++axis) shapes >> dims->d[axis];
    }
    symbolic[i].nbDims = ranged[i].desc.dims.nbDims;
    for (int axis = 0; axis < symbolic[i].nbDims; ++axis)
      symbolic[i].d[axis] = builder.constant(ranged[i].desc.dims.d[axis]);
  }
  EXPECT(build.getOutputShapes(symbolic.data(), inputs, nullptr, 0, &symbolic[inputs], outputs, builder) == 0);
  std::vector<DataType> types(inputs + outputs);
  std::vector<PluginTensorDesc> described;
  for (int i = 0; i < inputs + outputs; ++i) {
    PluginTensorDesc &offer = ranged[i].desc, taken{};
    offer.dims.nbDims = symbolic[i].nbDims;
    std::transform(symbolic[i].d, symbolic[i].d + offer.dims.nbDims, offer.dims.d, value_of);
    int accepted = 0;
    for (int type = 0; type < EnumMax<DataType>(); ++type) {
      for (int format = 0; format < EnumMax<TensorFormat>(); ++format) {
        offer.type = DataType(type), offer.format = TensorFormat(format);
        if (build.supportsFormatCombination(i, ranged.data(), inputs, outputs)) taken = offer, ++accepted;
      }
    }
    EXPECT(accepted == 1);
    described.push_back(offer = taken);
    std::cout << "\ntensor " << int(types[i] = offer.type) << " " << int(offer.format);
    for (int axis = 0; axis < offer.dims.nbDims; ++axis) std::cout << " " << offer.dims.d[axis];
  }
  std::vector<DataType> output_types(outputs);
  EXPECT(build.getOutputDataTypes(output_types.data(), outputs, types.data(), inputs) == 0);
  EXPECT(std::equal(output_types.begin(), output_types.end(), types.begin() + inputs));

  EXPECT(build.configurePlugin(ranged.data(), inputs, &ranged[inputs], outputs) == 0);
  const size_t workspace_bytes = build.getWorkspaceSize(ranged.data(), inputs, &ranged[inputs], outputs);
  EXPECT(build.getNbTactics() >= 0);
  std::vector<int32_t> tactics(1 + build.getNbTactics());
  EXPECT(build.getValidTactics(tactics.data() + 1, tactics.size() - 1) == 0);
  std::cout << "\nworkspace " << workspace_bytes << std::endl;

  const PluginFieldCollection* stored = runtime_of(*plugin).getFieldsToSerialize();
  EXPECT(stored->nbFields == 1 && stored->fields[0].type == PluginFieldType::kCHAR);
  EXPECT(std::string((const char*)stored->fields[0].data, stored->fields[0].length) == text.c_str());
  plugin.reset(creator.createPlugin("layer", stored, TensorRTPhase::kRUNTIME));
  EXPECT(plugin);
  plugin.reset(runtime_of(*plugin).attachToContext(nullptr));
  IPluginV3OneRuntime& runtime = runtime_of(*plugin);

  cudaStream_t stream = cudaStream_t(99);
  if (Buffer::on_gpu) EXPECT(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  for (const int32_t tactic : tactics) {
    std::vector<Buffer> buffers;
    std::vector<void*> pointers;
    for (int i = 0; i < inputs + outputs; ++i) {
      const DataType type = types[i];
      size_t bytes = type == DataType::kINT8 ? 1 : type == DataType::kHALF || type == DataType::kBF16 ? 2 : 4;
      for (int axis = 0; axis < described[i].dims.nbDims; ++axis) bytes *= described[i].dims.d[axis];
      pointers.push_back(buffers.emplace_back(bytes, 1 + i, read_file(folder + "/in" + std::to_string(i))).pointer);
    }
    // TensorRT's plans align a workspace to only 128 bytes.
    const Buffer workspace(128 + workspace_bytes, 512);
    EXPECT(runtime.setTactic(tactic) == 0);
    EXPECT(runtime.onShapeChange(described.data(), inputs, &described[inputs], outputs) == 0);
    if (Buffer::on_gpu) EXPECT(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess);
    EXPECT(runtime.enqueue(described.data(), &described[inputs], pointers.data(), &pointers[inputs],
                           workspace.pointer + 128, stream) == 0);
    if (!Buffer::on_gpu) continue;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    EXPECT(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
    EXPECT(cudaGraphInstantiate(&executable, graph, 0) == cudaSuccess);
    EXPECT(cudaGraphLaunch(executable, stream) == cudaSuccess);
    EXPECT(cudaStreamSynchronize(stream) == cudaSuccess);
    workspace.read();
    for (int i = 0; i < outputs; ++i)
      std::ofstream(folder + "/out" + std::to_string(i) + "-" + std::to_string(tactic)) << buffers[inputs + i].read();
  }
}

int main(int count, char** arguments) {
  void *tensorrt = nullptr, *loaded = nullptr;
  IPluginRegistry* registry = nullptr;
  for (int at = 1; at + 1 < count; at += 2) {
    const std::string step = arguments[at];
    const char* path = arguments[at + 1];
    if (step == "tensorrt") {
      EXPECT(tensorrt = dlopen(path, RTLD_NOW | RTLD_LOCAL));
      registry = reinterpret_cast<decltype(&getPluginRegistry)>(dlsym(tensorrt, "getPluginRegistry"))();
    } else if (step == "runtime") {  // its own registry, as `trtexec --dynamicPlugins` uses; it needs a GPU
      const auto create = dlsym(tensorrt, "createInferRuntime_INTERNAL");
      void* runtime = reinterpret_cast<decltype(&createInferRuntime_INTERNAL)>(create)(
          static_cast<ILogger*>(new Logger), NV_TENSORRT_VERSION);
      EXPECT(runtime);
      registry = &static_cast<IRuntime*>(runtime)->getPluginRegistry();
    } else if (step == "dlopen") {  // as Triton does
      EXPECT(loaded = dlopen(path, RTLD_NOW | RTLD_LOCAL));
    } else if (step == "dlclose") {
      EXPECT(dlclose(loaded) == 0);
    } else if (step == "load_library") {
      EXPECT(loaded = registry->loadLibrary(path));
    } else if (step == "deregister_library") {
      registry->deregisterLibrary(loaded);
    } else if (step == "chdir") {
      EXPECT(chdir(path) == 0);
    } else {
      Buffer::on_gpu = step == "gpu_layer";
      run_layer(*registry, path);
    }
  }
}
