// The one IPluginV3 through which every kernel enters TensorRT. pipeline/runtime/adapter.py is its Python twin.
#pragma once

#include <NvInferRuntime.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>

#include "tensorrt/description.h"
#include "tensorrt/kernels.h"

namespace pipeline {

namespace trt = nvinfer1;

constexpr const char *kName = "PipelinePlugin", *kNamespace = "trt_pipeline", *kField = "description";

// In the order of DType and Format.
constexpr trt::DataType kTypes[] = {trt::DataType::kFLOAT, trt::DataType::kHALF,  trt::DataType::kBF16,
                                    trt::DataType::kINT8,  trt::DataType::kINT32, trt::DataType::kINT64,
                                    trt::DataType::kUINT8, trt::DataType::kBOOL};
constexpr trt::TensorFormat kFormats[] = {
    trt::TensorFormat::kLINEAR, trt::TensorFormat::kCHW2,  trt::TensorFormat::kCHW4, trt::TensorFormat::kCHW32,
    trt::TensorFormat::kHWC8,   trt::TensorFormat::kHWC16, trt::TensorFormat::kDHWC8};

// Only `loadLibrary` provides one.
inline std::atomic<trt::ILoggerFinder*> logger_finder;

// The latest failures of the layers, for a host that would put them in its own error. TensorRT does not pass them on.
class Failures {
 public:
  void add(std::string message) {
    const std::lock_guard lock(mutex_);
    if (messages_.size() == kMost) messages_.pop_front();
    messages_.push_back(std::move(message));
  }
  // Gives the oldest, which lasts until the thread's next call, or null.
  const char* take() {
    static thread_local std::string taken;
    const std::lock_guard lock(mutex_);
    if (messages_.empty()) return nullptr;
    taken = std::move(messages_.front());
    messages_.pop_front();
    return taken.c_str();
  }

 private:
  static constexpr size_t kMost = 20;
  std::mutex mutex_;
  std::deque<std::string> messages_;
};

// Never destroyed, as a layer may outlive this library's statics.
inline Failures& failures = *new Failures;

// No exception may reach TensorRT. Reports one, adds it to `record` unless that is null, and gives `failure` in its
// place.
template <class Result, class Body>
Result guarded(const char* subject, Result failure, Body body, Failures* record = &failures) noexcept {
  std::string message;
  try {
    return body();
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "it threw something that is not a std::exception";
  }
  message = subject + (": " + message);
  if (record) record->add(message);
  message.insert(0, "trt-pipeline: ");
  trt::ILoggerFinder* finder = logger_finder;
  if (trt::ILogger* logger = finder ? finder->findLogger() : nullptr)
    logger->log(trt::ILogger::Severity::kERROR, message.c_str());
  else
    std::fprintf(stderr, "%s\n", message.c_str());
  return failure;
}

struct Symbols {
  trt::IExprBuilder& builder;

  const trt::IDimensionExpr* number(int64_t value) const { return builder.constant(value); }
  const trt::IDimensionExpr* apply(Size::Kind kind, const trt::IDimensionExpr* left,
                                   const trt::IDimensionExpr* right) const {
    using Operation = trt::DimensionOperation;
    constexpr Operation operations[] = {Operation::kSUM, Operation::kPROD, Operation::kFLOOR_DIV, Operation::kMIN,
                                        Operation::kMAX};
    if (!left || !right) throw std::runtime_error("TensorRT could not express the shape of an output");
    return builder.operation(operations[kind - Size::kSum], *left, *right);
  }
};

using Shapes = std::vector<trt::Dims>;

template <class Described>
Shapes shapes_of(const Described* tensors, int32_t count, trt::Dims Described::* which) {
  Shapes shapes;
  for (int32_t index = 0; index < count; ++index) shapes.push_back(tensors[index].*which);
  return shapes;
}

inline bool same_shape(const trt::Dims& dims, const int64_t* shape, int32_t rank) {
  return dims.nbDims == rank && std::equal(shape, shape + rank, dims.d);
}

// TensorRT checks each input against its profile's min and max, but knows nothing of a dim's `multiple_of`.
inline void check_profiles(const Description& description, const Shapes& shapes) {
  if (description.profiles.empty()) return;
  const Sizes compute(description, shapes, Integers{});
  const auto allows = [&](const Limit& limit) {
    const int64_t value = compute(limit.size);
    return limit.min <= value && value <= limit.max && value % limit.multiple_of == 0;
  };
  for (const auto& limits : description.profiles)
    if (std::all_of(limits.begin(), limits.end(), allows)) return;

  std::ostringstream message;
  message << "the inputs have ";
  for (const Limit& limit : description.profiles[0]) message << limit.name << " = " << compute(limit.size) << ", ";
  const char* separator = "but the engine was built for ";
  for (const auto& limits : description.profiles) {
    for (const Limit& limit : limits) {
      message << std::exchange(separator, ", ") << limit.name << " from " << limit.min << " to " << limit.max
              << " in steps of " << limit.multiple_of;
    }
    separator = "; or ";
  }
  throw std::runtime_error(message.str());
}

// A layer at one set of shapes.
struct Call {
  std::string attrs;
  std::vector<Tensor> inputs, outputs;

  Call(const Description& description, const Shapes& shapes) : attrs(description.attrs) {
    const Sizes compute(description, shapes, Integers{});
    for (const auto& [offset, size] : description.patches) {
      const int64_t value = compute(size);
      std::memcpy(&attrs[offset], &value, sizeof value);
    }
    const auto tensor = [&](const Spec& spec) {
      Tensor result{nullptr, spec.dtype, spec.format, spec.present ? int32_t(spec.shape.size()) : -1, {}};
      for (int axis = 0; axis < result.rank; ++axis) result.shape[axis] = compute(spec.shape[axis]);
      return result;
    };
    for (const Spec& spec : description.inputs) inputs.push_back(tensor(spec));
    for (const Spec& spec : description.outputs) outputs.push_back(tensor(spec));
  }

  RawCall raw(int32_t tactic, void* workspace = nullptr, void* stream = nullptr) const {
    return {nullptr,   attrs.data(), inputs.data(), outputs.data(), int32_t(inputs.size()), int32_t(outputs.size()),
            workspace, stream,       tactic};
  }

  // TensorRT checks each input against its profile, but not that they fit each other.
  static void bind(std::vector<Tensor>& tensors, const trt::PluginTensorDesc* described, const void* const* pointers) {
    for (Tensor& tensor : tensors) {
      if (!tensor) continue;
      if (!same_shape(described++->dims, tensor.shape, tensor.rank))
        throw std::runtime_error("the shapes of its tensors are not ones that the engine was built for");
      tensor.data = const_cast<void*>(*pointers++);
    }
  }
};

class Layer final : public trt::IPluginV3,
                    public trt::IPluginV3OneCore,
                    public trt::IPluginV3OneBuild,
                    public trt::IPluginV3OneRuntime {
 public:
  // A missing library shows when the engine is loaded, and not at its first request.
  explicit Layer(std::shared_ptr<const Description> description)
      : description_(std::move(description)),
        library_(kernel_library(description_->library)),
        subject_("op " + description_->name),
        cache_id_(std::to_string(std::hash<std::string>()(description_->library + description_->attrs)) + " " +
                  std::to_string(description_->workspace_bytes)),
        field_(kField, description_->text.data(), trt::PluginFieldType::kCHAR, description_->text.size()) {}

  trt::IPluginCapability* getCapabilityInterface(trt::PluginCapabilityType type) noexcept override {
    if (type == trt::PluginCapabilityType::kBUILD) return static_cast<trt::IPluginV3OneBuild*>(this);
    if (type == trt::PluginCapabilityType::kRUNTIME) return static_cast<trt::IPluginV3OneRuntime*>(this);
    return static_cast<trt::IPluginV3OneCore*>(this);
  }
  trt::IPluginV3* clone() noexcept override {
    return guarded<Layer*>(subject_.c_str(), nullptr, [&] {
      auto copy = std::make_unique<Layer>(description_);
      copy->tactic_ = tactic_;
      copy->static_shapes_ = static_shapes_;
      return copy.release();
    });
  }

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return description_->version; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

  int32_t getNbOutputs() const noexcept override { return description_->outputs.size(); }
  const char* getTimingCacheID() noexcept override { return cache_id_.c_str(); }

  int32_t getOutputDataTypes(trt::DataType* types, int32_t count, const trt::DataType*,
                             int32_t) const noexcept override {
    return status([&] {
      for (int32_t index = 0; index < count; ++index) types[index] = kTypes[int(description_->outputs.at(index).dtype)];
    });
  }

  int32_t getOutputShapes(const trt::DimsExprs* inputs, int32_t input_count, const trt::DimsExprs*, int32_t,
                          trt::DimsExprs* outputs, int32_t count, trt::IExprBuilder& builder) noexcept override {
    return status([&] {
      const std::vector<trt::DimsExprs> shapes(inputs, inputs + input_count);
      const Sizes compute(*description_, shapes, Symbols{builder});
      for (int32_t index = 0; index < count; ++index) {
        const std::vector<Size>& shape = description_->outputs.at(index).shape;
        outputs[index].nbDims = shape.size();
        for (size_t axis = 0; axis < shape.size(); ++axis) outputs[index].d[axis] = compute(shape[axis]);
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const trt::DynamicPluginTensorDesc* tensors, int32_t input_count,
                                 int32_t) noexcept override {
    return guarded(subject_.c_str(), false, [&] {
      const Spec& spec = position < input_count ? description_->layer_inputs.at(position)
                                                : description_->outputs.at(position - input_count);
      const trt::PluginTensorDesc& offer = tensors[position].desc;
      return offer.type == kTypes[int(spec.dtype)] && offer.format == kFormats[int(spec.format)];
    });
  }

  int32_t configurePlugin(const trt::DynamicPluginTensorDesc* inputs, int32_t count,
                          const trt::DynamicPluginTensorDesc*, int32_t) noexcept override {
    return status([&] {
      const auto fixed = [](const auto& input) { return same_shape(input.min, input.max.d, input.max.nbDims); };
      static_shapes_.reset();
      if (std::all_of(inputs, inputs + count, fixed))
        static_shapes_ = shapes_of(inputs, count, &trt::DynamicPluginTensorDesc::max);
    });
  }

  // None is offered if the build has settled them, or for dynamic shapes, as TensorRT keeps one for a whole profile.
  int32_t getNbTactics() noexcept override {
    return guarded(subject_.c_str(), -1, [&] {
      if (!static_shapes_ || description_->workspace_bytes >= 0) return 0;
      return kernel().last_tactic(Call(*description_, *static_shapes_).raw(0)) + 1;
    });
  }
  // TensorRT reserves 0, so its numbers are one higher than the kernel's.
  int32_t getValidTactics(int32_t* tactics, int32_t count) noexcept override {
    std::iota(tactics, tactics + count, 1);
    return 0;
  }
  int32_t setTactic(int32_t tactic) noexcept override {
    tactic_ = std::max(tactic - 1, 0);
    return 0;
  }

  // Between the corners, a kernel may choose a tactic that it would not choose at any of them. So all count,
  // up to what the build has measured.
  size_t getWorkspaceSize(const trt::DynamicPluginTensorDesc* inputs, int32_t count,
                          const trt::DynamicPluginTensorDesc*, int32_t) const noexcept override {
    using Ranged = trt::DynamicPluginTensorDesc;
    // There is no status to return, so a failure asks for more than any GPU has.
    return guarded(subject_.c_str(), size_t(1) << 48, [&] {
      size_t most = 0;
      for (const auto corner : {&Ranged::min, &Ranged::opt, &Ranged::max}) {
        const Call call(*description_, shapes_of(inputs, count, corner));
        for (int32_t tactic = kernel().last_tactic(call.raw(0)); tactic >= 0; --tactic)
          most = std::max(most, kernel().workspace_size(call.raw(tactic)));
      }
      if (description_->workspace_bytes >= 0) most = std::min<size_t>(most, description_->workspace_bytes);
      return most ? most + description_->workspace_alignment - 1 : 0;
    });
  }

  trt::IPluginV3* attachToContext(trt::IPluginResourceContext*) noexcept override { return clone(); }
  const trt::PluginFieldCollection* getFieldsToSerialize() noexcept override { return &fields_; }

  // The kernel's state is made now, because a launch may not allocate on the GPU.
  int32_t onShapeChange(const trt::PluginTensorDesc*, int32_t, const trt::PluginTensorDesc*,
                        int32_t) noexcept override {
    return status([&] { kernel(); });
  }

  int32_t enqueue(const trt::PluginTensorDesc* described_inputs, const trt::PluginTensorDesc* described_outputs,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return status([&] {
      const int32_t count = description_->layer_inputs.size();
      const Shapes shapes = shapes_of(described_inputs, count, &trt::PluginTensorDesc::dims);
      check_profiles(*description_, shapes);
      Call call(*description_, shapes);
      Call::bind(call.inputs, described_inputs, inputs);
      Call::bind(call.outputs, described_outputs, outputs);
      const size_t gap = -reinterpret_cast<uintptr_t>(workspace) % description_->workspace_alignment;
      const auto tuned = description_->tactics.find(Sizes(*description_, shapes, Integers{}).dims());
      const int32_t tactic = tuned == description_->tactics.end() ? tactic_ : tuned->second;
      kernel().launch(call.raw(tactic, static_cast<char*>(workspace) + gap, stream));
    });
  }

 private:
  template <class Body>
  int32_t status(Body body) const noexcept {
    return guarded(subject_.c_str(), -1, [&] { return body(), 0; });
  }
  const Kernel& kernel() const { return kernel_ ? *kernel_ : kernel_.emplace(library_); }

  const std::shared_ptr<const Description> description_;
  const KernelLibrary& library_;
  const std::string subject_, cache_id_;
  const trt::PluginField field_;
  const trt::PluginFieldCollection fields_{1, &field_};
  mutable std::optional<Kernel> kernel_;
  std::optional<Shapes> static_shapes_;
  int32_t tactic_ = 0;
};

}  // namespace pipeline
