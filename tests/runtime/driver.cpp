// Lets Python call a layer of the C++ adapter as an execution context does, which TensorRT's bindings do not allow.
#include <NvInferRuntime.h>

#include <cstring>
#include <vector>

using namespace nvinfer1;

extern "C" IPluginCapability* make_layer(IPluginCreatorInterface* const* (*get_creators)(int32_t&), const char* text) {
  int32_t count;
  auto* creator = static_cast<IPluginCreatorV3One*>(get_creators(count)[0]);
  const PluginField field("description", text, PluginFieldType::kCHAR, std::strlen(text));
  const PluginFieldCollection fields{1, &field};
  IPluginV3* layer = creator->createPlugin("layer", &fields, TensorRTPhase::kRUNTIME);
  return layer ? layer->getCapabilityInterface(PluginCapabilityType::kRUNTIME) : nullptr;
}

// `shapes` holds the rank and then the sizes of each tensor. Both it and `pointers` have the inputs first.
extern "C" int enqueue_layer(IPluginCapability* layer, int inputs, int outputs, const int64_t* shapes,
                             void* const* pointers, void* workspace, cudaStream_t stream) {
  std::vector<PluginTensorDesc> described(inputs + outputs);
  for (PluginTensorDesc& tensor : described) {
    tensor.dims.nbDims = *shapes++;
    for (int axis = 0; axis < tensor.dims.nbDims; ++axis) tensor.dims.d[axis] = *shapes++;
  }
  return static_cast<IPluginV3OneRuntime*>(layer)->enqueue(described.data(), &described[inputs], pointers,
                                                           pointers + inputs, workspace, stream);
}
