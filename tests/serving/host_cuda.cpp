// Stands in for the CUDA runtime, in host memory, so that C programs can run kernel libraries that need no GPU.
// A launch runs at once, even in a capture, and so a graph has nothing to replay. $GPU_NAME and $GPU_SM name the
// device.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

static int current_device;
static bool capturing;

// A capture forbids these calls.
static cudaError_t outside_capture() { return capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess; }

const char* cudaGetErrorString(cudaError_t) { return "the stand-in refused a call"; }
cudaError_t cudaSetDevice(int device) { return current_device = device, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  std::strcpy(properties->name, std::getenv("GPU_NAME"));
  properties->major = std::atoi(std::getenv("GPU_SM")) / 10, properties->minor = std::atoi(std::getenv("GPU_SM")) % 10;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = nullptr;
  return bytes && posix_memalign(memory, 256, bytes) ? cudaErrorMemoryAllocation : outside_capture();
}
cudaError_t cudaFree(void* memory) { return std::free(memory), outside_capture(); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  if (bytes) std::memcpy(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind), outside_capture();
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = cudaStream_t(64), cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return outside_capture(); }
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) { return capturing = true, cudaSuccess; }
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t*) { return capturing = false, cudaSuccess; }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t*, cudaGraph_t, unsigned long long) { return cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
