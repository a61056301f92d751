// Makes layers in each way that TensorRT can, and deletes them as it does, most before it has asked them anything.
#include <NvInferRuntime.h>

#include <cstring>

using namespace nvinfer1;

extern "C" void make_and_delete(IPluginRegistry* (*registry)(), const char* version, const char* text) {
  auto* creator = static_cast<IPluginCreatorV3One*>(registry()->getCreator("PipelinePlugin", version, "trt_pipeline"));
  const PluginField field("description", text, PluginFieldType::kCHAR, std::strlen(text));
  const PluginFieldCollection fields{1, &field};
  delete creator->createPlugin("layer", &fields, TensorRTPhase::kBUILD);

  IPluginV3* plugin = creator->createPlugin("layer", &fields, TensorRTPhase::kRUNTIME);
  delete plugin->clone();
  auto* runtime = static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  delete runtime->attachToContext(nullptr);
  delete plugin;
}
