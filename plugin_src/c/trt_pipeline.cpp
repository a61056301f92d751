// Implements trt_pipeline.h. The export has settled the launches, the formula of every size and the order of the
// buffers in memory, so this evaluates the plan at the caller's shapes and calls the kernel libraries.
#include "trt_pipeline.h"

#include <cstdio>
#include <cstring>
#include <memory>

#include "plan.h"
#include "tensorrt/kernels.h"

namespace pipeline::exported {
namespace {

static_assert(TRTP_MAX_RANK == kMaxRank && TRTP_BOOL == int(DType::boolean));

// No tensor has a longer axis, and arithmetic on one could overflow.
constexpr int64_t kMaxLength = int64_t(1) << 40;

// No exception may reach C.
template <class Body>
const char* guarded(Body body) noexcept {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(what + (": " + std::string(cudaGetErrorString(status))));
}

int current_device() {
  int device;
  check(cudaGetDevice(&device), "no usable GPU");
  return device;
}

size_t padded(size_t bytes) { return (bytes + TRTP_ALIGNMENT - 1) / TRTP_ALIGNMENT * TRTP_ALIGNMENT; }

trtp_shape shape_of(const std::vector<Size>& sizes, const Variables& variables) {
  trtp_shape shape{int32_t(sizes.size()), {}};
  for (int axis = 0; axis < shape.rank; ++axis) shape.sizes[axis] = value_of(sizes[axis], variables);
  return shape;
}

trtp_tensor declared(const Port& port) {
  trtp_tensor tensor{port.name.c_str(), trtp_dtype(port.spec.dtype), {}, 0, !port.true_shape.empty()};
  for (const Size& size : port.spec.shape)
    tensor.shape.sizes[tensor.shape.rank++] = size.kind == Size::kNumber ? size.value : -1;
  return tensor;
}

struct Engine : trtp_engine {
  const Plan plan;
  const int device;
  std::string gpu;
  std::vector<const Port*> ports;    // the inputs, then the outputs
  std::vector<trtp_tensor> tensors;  // likewise
  std::vector<trtp_shape> corner_shapes;
  std::vector<trtp_profile> corners;
  std::map<std::string, decltype(&plugin_tactic_name)> tactic_names;  // by library; null if it exports none
  std::unique_ptr<void, decltype(&cudaFree)> weights{nullptr, cudaFree};

  // None of the model's code is loaded until every check has passed.
  explicit Engine(const std::filesystem::path& folder) : plan(folder / kPlanFile), device(current_device()) {
    const std::string stored = read_file(folder / kWeightsFile);
    check_checksum(folder / kWeightsFile, stored, plan.weights_checksum);
    for (const auto& [name, checksum] : plan.plugins)
      check_checksum(folder / kPluginsFolder / name, read_file(folder / kPluginsFolder / name), checksum);
    identify_gpu();
    for (const auto& plugin : plan.plugins) load_plugin(folder / kPluginsFolder / plugin.first);
    upload(stored);
    describe();
  }

  void check_device() const {
    if (const int current = current_device(); current != device) {
      throw std::runtime_error("the engine is on GPU " + std::to_string(device) + ", but this thread's device is " +
                               std::to_string(current) + ". Call cudaSetDevice first");
    }
  }

  // Returns the variables of these input shapes, or refuses them.
  Variables accept(const trtp_shape* shapes) const {
    Variables axes;
    for (int input = 0; input < num_inputs; ++input) {
      const trtp_shape& shape = shapes[input];
      if (shape.rank != inputs[input].shape.rank) refuse(input, shape);
      for (int axis = 0; axis < shape.rank; ++axis) {
        if (shape.sizes[axis] < 1 || shape.sizes[axis] > kMaxLength) refuse(input, shape);
        axes.push_back(shape.sizes[axis]);
      }
    }
    const auto allows = [&](const Limit& limit) {
      const int64_t value = value_of(limit.size, axes);
      return limit.min <= value && value <= limit.max && value % limit.multiple_of == 0;
    };
    const auto holds = [&](const Profile& one) { return std::all_of(one.limits.begin(), one.limits.end(), allows); };
    if (std::none_of(plan.profiles.begin(), plan.profiles.end(), holds))
      throw std::runtime_error("the inputs have " + dims_text(axes) + ", but the engine was built for " + plan.ranges);
    for (int input = 0; input < num_inputs; ++input) {
      const trtp_shape expected = shape_of(plan.inputs[input].spec.shape, axes);
      if (!std::equal(expected.sizes, expected.sizes + expected.rank, shapes[input].sizes))
        refuse(input, shapes[input], dims_text(axes));
    }
    return axes;
  }

 private:
  void identify_gpu() {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device), "no usable GPU");
    gpu = properties.name;
    gpu.erase(gpu.find_last_not_of(' ') + 1);
    const int architecture = 10 * properties.major + properties.minor;
    if (std::count(plan.architectures.begin(), plan.architectures.end(), architecture)) return;
    throw std::runtime_error("the model's plugins are for " + plan.target + ", but the " + gpu + " is sm_" +
                             std::to_string(architecture) + ". List this GPU in builder.architectures, and rebuild");
  }

  // Libraries stay loaded, and `kernel_library` finds them by their names.
  void load_plugin(const std::filesystem::path& path) {
    void* handle = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!handle) {
      throw std::runtime_error(std::string("cannot load a plugin: ") + dlerror() +
                               ". If libcublasLt.so.13 is missing, add its folder to LD_LIBRARY_PATH");
    }
    kernel_library(path.filename());
    tactic_names[path.filename()] =
        reinterpret_cast<decltype(&plugin_tactic_name)>(dlsym(handle, "plugin_tactic_name"));
  }

  // A copy from pageable memory may still be under way when it returns, and the caller's stream would not wait for it.
  void upload(const std::string& stored) {
    if (stored.empty()) return;
    void* memory;
    check(cudaMalloc(&memory, stored.size()), "cannot allocate the weights");
    weights.reset(memory);
    check(cudaMemcpyAsync(memory, stored.data(), stored.size(), cudaMemcpyHostToDevice, cudaStreamPerThread),
          "cannot copy the weights");
    check(cudaStreamSynchronize(cudaStreamPerThread), "cannot copy the weights");
  }

  // Fills in the public members.
  void describe() {
    num_inputs = plan.inputs.size(), num_outputs = plan.outputs.size();
    num_profiles = plan.profiles.size(), num_counts = plan.num_counts;
    for (const auto* side : {&plan.inputs, &plan.outputs})
      for (const Port& port : *side) ports.push_back(&port), tensors.push_back(declared(port));
    for (const Profile& profile : plan.profiles)
      for (const Variables& corner : profile.corners)
        for (const Port& input : plan.inputs) corner_shapes.push_back(shape_of(input.spec.shape, corner));
    for (int profile = 0; profile < num_profiles; ++profile) {
      const trtp_shape* first = corner_shapes.data() + 3 * profile * num_inputs;
      corners.push_back({first, first + num_inputs, first + 2 * num_inputs});
    }
    inputs = tensors.data(), outputs = inputs + num_inputs, profiles = corners.data();
  }

  std::string dims_text(const Variables& axes) const {
    std::string text;
    for (const Limit& limit : plan.profiles[0].limits)
      text += (text.empty() ? "" : ", ") + limit.name + " = " + std::to_string(value_of(limit.size, axes));
    return text;
  }

  [[noreturn]] void refuse(int input, const trtp_shape& shape, const std::string& dims = "") const {
    const Port& port = plan.inputs[input];
    const std::string rule = "the input '" + port.name + "' must be " + port.shape_text;
    if (shape.rank < 0 || shape.rank > kMaxRank)
      throw std::runtime_error(rule + ", but its rank is " + std::to_string(shape.rank));
    std::string sizes;
    for (int axis = 0; axis < shape.rank; ++axis) sizes += (axis ? ", " : "") + std::to_string(shape.sizes[axis]);
    throw std::runtime_error(rule + ", but is [" + sizes + "]" + (dims.empty() ? "" : " (" + dims + ")"));
  }
};

// One step at one set of shapes.
class Launch {
 public:
  size_t workspace_offset = 0;

  Launch(const Step& step, const Variables& axes)
      : step_(step), library_(kernel_library(step.library)), attrs_(step.attrs) {
    for (const auto& [offset, size] : step.patches) {
      const int64_t value = value_of(size, axes);
      std::memcpy(&attrs_[offset], &value, sizeof value);
    }
    for (const Spec& spec : step.tensors) tensors_.push_back(tensor_of(spec, axes));
    call_.attrs = attrs_.data();
    call_.num_inputs = step.num_inputs, call_.num_outputs = tensors_.size() - step.num_inputs;
    call_.inputs = tensors_.data(), call_.outputs = call_.inputs + step.num_inputs;
    check(library_.create(&call_.state));
  }
  Launch(const Launch&) = delete;
  ~Launch() { library_.destroy(call_.state); }

  // A kernel may no longer offer the tactic, as when cuBLASLt is another release. One with no names has numbers.
  void use_tactic(const std::string& name, decltype(&plugin_tactic_name) name_of) {
    int32_t count = 0;
    check(library_.tactics(&call_, &count));
    for (call_.tactic = 1; call_.tactic <= count; ++call_.tactic) {
      const char* given = name_of ? name_of(&call_) : nullptr;
      if (name == (given ? given : std::to_string(call_.tactic))) return;
    }
    call_.tactic = 0;
    std::fprintf(stderr, "trt-pipeline: op %s has no tactic %s here, so it uses its default. %s\n", step_.name.c_str(),
                 name.c_str(), "Rebuild the bundle to tune it again");
  }

  size_t workspace_bytes() const {
    size_t bytes = 0;
    check(library_.workspace_size(&call_, &bytes));
    return bytes;
  }

  void enqueue(const std::vector<char*>& addresses, char* scratch, cudaStream_t stream) {
    auto slot = step_.slots.begin();
    for (Tensor& tensor : tensors_)
      if (tensor) tensor.data = addresses[*slot++];
    call_.workspace = scratch + workspace_offset, call_.stream = stream;
    check(library_.launch(&call_));
  }

 private:
  void check(const char* message) const {
    if (message) throw std::runtime_error("the plugin of op " + step_.name + " failed: " + message);
  }

  const Step& step_;
  const KernelLibrary& library_;
  std::string attrs_;
  std::vector<Tensor> tensors_;
  RawCall call_{};
};

struct Context : trtp_context {
  const Engine& engine;
  const Variables axes;
  std::vector<trtp_tensor> tensors;  // the inputs, then the outputs
  std::vector<size_t> offsets;       // of the buffers
  std::vector<std::unique_ptr<Launch>> launches;
  mutable std::vector<char*> addresses;  // by slot

  Context(const Engine& engine, const trtp_shape* shapes)
      : engine(engine), axes(engine.accept(shapes)), tensors(engine.tensors) {
    const Plan& plan = engine.plan;
    engine.check_device();
    for (size_t index = 0; index < tensors.size(); ++index) {
      const Spec& spec = engine.ports[index]->spec;
      tensors[index].shape = shape_of(spec.shape, axes);
      tensors[index].bytes = tensor_of(spec, axes).bytes();
    }
    inputs = tensors.data(), outputs = inputs + engine.num_inputs;
    for (const Step& step : plan.steps) launches.push_back(std::make_unique<Launch>(step, axes));
    use_tuned_tactics();
    place();
    addresses.resize(tensors.size());
    for (int64_t offset : plan.weight_offsets) addresses.push_back(static_cast<char*>(engine.weights.get()) + offset);
    addresses.resize(addresses.size() + offsets.size());
  }

  void enqueue(const void* const* given_inputs, void* const* given_outputs, char* scratch, cudaStream_t stream) const {
    engine.check_device();
    for (int input = 0; input < engine.num_inputs; ++input)
      addresses[input] = static_cast<char*>(const_cast<void*>(given_inputs[input]));
    for (int output = 0; output < engine.num_outputs; ++output)
      addresses[engine.num_inputs + output] = static_cast<char*>(given_outputs[output]);
    check_buffers(scratch);
    std::transform(offsets.begin(), offsets.end(), addresses.end() - offsets.size(),
                   [&](size_t offset) { return scratch + offset; });
    for (const auto& launch : launches) launch->enqueue(addresses, scratch, stream);
  }

 private:
  void use_tuned_tactics() {
    const Plan& plan = engine.plan;
    const auto applies = [&](const Tuned& entry) {
      const auto at_most = [](const Variables& low, const Variables& high) {
        return std::equal(low.begin(), low.end(), high.begin(), high.end(), std::less_equal<>());
      };
      return entry.gpu == engine.gpu && at_most(entry.least, axes) && at_most(axes, entry.most);
    };
    const auto tuned = std::find_if(plan.tuned.begin(), plan.tuned.end(), applies);
    if (tuned == plan.tuned.end()) return;
    for (size_t index = 0; index < launches.size(); ++index) {
      if (tuned->tactics[index] == "default") continue;
      launches[index]->use_tactic(tuned->tactics[index], engine.tactic_names.at(plan.steps[index].library));
    }
  }

  void place() {
    std::vector<size_t> ends;
    scratch_bytes = TRTP_ALIGNMENT;
    const auto put_above = [&](const std::vector<int64_t>& below, size_t bytes) {
      size_t offset = 0;
      for (int64_t buffer : below) offset = std::max(offset, ends[buffer]);
      ends.push_back(offset + padded(bytes));
      scratch_bytes = std::max(scratch_bytes, ends.back());
      return offset;
    };
    for (const Buffer& buffer : engine.plan.buffers)
      offsets.push_back(put_above(buffer.below, tensor_of(buffer.spec, axes).bytes()));
    for (size_t index = 0; index < launches.size(); ++index)
      launches[index]->workspace_offset = put_above(engine.plan.steps[index].live, launches[index]->workspace_bytes());
  }

  // Here the scratch memory is numbered after the outputs.
  void check_buffers(const char* scratch) const {
    const int last = tensors.size();
    const auto start = [&](int index) { return uintptr_t(index == last ? scratch : addresses[index]); };
    const auto end = [&](int index) { return start(index) + (index == last ? scratch_bytes : tensors[index].bytes); };
    const auto name = [&](int index) -> std::string {
      if (index == last) return "the scratch memory";
      return (index < engine.num_inputs ? "the input '" : "the output '") + engine.ports[index]->name + "'";
    };
    for (int index = 0; index <= last; ++index) {
      if (start(index) == end(index)) continue;
      if (!start(index)) throw std::runtime_error(name(index) + " is null");
      if (start(index) % TRTP_ALIGNMENT) throw std::runtime_error(name(index) + " is not aligned to 256 bytes");
      if (index < engine.num_inputs) continue;
      for (int other = 0; other < index; ++other) {
        if (std::max(start(index), start(other)) < std::min(end(index), end(other)))
          throw std::runtime_error(name(index) + " overlaps " + name(other));
      }
    }
  }
};

}  // namespace
}  // namespace pipeline::exported

using namespace pipeline::exported;

const char* trtp_load(const char* folder, const trtp_engine** engine) {
  return guarded([&] {
    require(folder && engine, "an argument of trtp_load is null");
    *engine = nullptr;
    *engine = new Engine(folder);
  });
}

void trtp_unload(const trtp_engine* engine) { delete static_cast<const Engine*>(engine); }

const char* trtp_prepare(const trtp_engine* engine, const trtp_shape* shapes, const trtp_context** context) {
  return guarded([&] {
    require(engine && shapes && context, "an argument of trtp_prepare is null");
    *context = nullptr;
    *context = new Context(*static_cast<const Engine*>(engine), shapes);
  });
}

void trtp_release(const trtp_context* context) { delete static_cast<const Context*>(context); }

const char* trtp_enqueue(const trtp_context* context, const void* const* inputs, void* const* outputs, void* scratch,
                         cudaStream_t stream) {
  return guarded([&] {
    require(context && inputs && outputs, "an argument of trtp_enqueue is null");
    static_cast<const Context*>(context)->enqueue(inputs, outputs, static_cast<char*>(scratch), stream);
  });
}

const char* trtp_true_shape(const trtp_context* context, int32_t output, const int64_t* counts, trtp_shape* shape) {
  return guarded([&] {
    require(context && shape, "an argument of trtp_true_shape is null");
    const Context& prepared = *static_cast<const Context*>(context);
    const Engine& engine = prepared.engine;
    require(0 <= output && output < engine.num_outputs, "the engine has no output of that index");
    *shape = prepared.outputs[output].shape;
    if (!prepared.outputs[output].padded) return;
    require(counts, "the length of this output depends on data, so its true shape needs the counts");
    Variables variables = prepared.axes;
    variables.insert(variables.end(), counts, counts + engine.num_counts);
    *shape = shape_of(engine.plan.outputs[output].true_shape, variables);
  });
}
