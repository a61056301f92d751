// Takes the place of the CUDA runtime and of cuBLASLt's launches, and records what a plugin asks to launch.
// No kernel runs, and no pointer is followed. `recorder_select` sets the limits that the plugin is told.
#include <cublasLt.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <set>
#include <string>
#include <utility>

static int architecture, multiprocessors, shared_bytes;
static std::map<const void*, std::string> names;
static std::set<const void*> opted_in;
static std::string launches;
static cudaLaunchConfig_t pushed;

// These are the limits that the driver API's reference gives for cuTensorMapEncodeTiled.
static CUresult encode_tensor_map(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void* data,
                                  const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box) {
  bool valid = architecture >= 90 && uintptr_t(data) % 16 == 0;
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    valid &= shape[axis] > 0 && shape[axis] <= 1ull << 32 && box[axis] > 0 && box[axis] <= 256;
    if (axis > 0) valid &= strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40;
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// And these for cuTensorMapEncodeIm2col, with four axes.
static CUresult encode_im2col(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void* data, const cuuint64_t*,
                              const cuuint64_t* strides, const int* lower, const int* upper, cuuint32_t channels,
                              cuuint32_t pixels) {
  bool valid = architecture >= 90 && rank == 4 && uintptr_t(data) % 16 == 0 && strides[0] % 16 == 0;
  for (int corner : {lower[0], lower[1], upper[0], upper[1]}) valid &= corner >= -128 && corner <= 127;
  return valid && channels <= 256 && pixels <= 1024 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

extern "C" {

void recorder_select(int sm, int count, int bytes) { architecture = sm, multiprocessors = count, shared_bytes = bytes; }

// Returns a line for each launch since the last call: the kernel, its blocks, threads and dynamic shared memory,
// whether it may have more than 48 KiB, and its count of launch attributes.
const char* recorder_take() {
  static std::string taken;
  return (taken = std::exchange(launches, "")).c_str();
}

// The code that nvcc adds to a library calls these.
void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) { names[kernel] = name; }

const char* cudaGetErrorString(cudaError_t) { return "the recorder does not know this device attribute"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> known{{cudaDevAttrComputeCapabilityMajor, architecture / 10},
                                            {cudaDevAttrMultiProcessorCount, multiprocessors},
                                            {cudaDevAttrMaxSharedMemoryPerBlockOptin, shared_bytes}};
  if (!known.count(attribute)) return cudaErrorInvalidValue;
  return *value = known.at(attribute), cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) { return *attributes = {}, cudaSuccess; }

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) opted_in.insert(kernel);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 1, cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  const bool im2col = name == std::string("cuTensorMapEncodeIm2col");
  *function = im2col ? reinterpret_cast<void*>(encode_im2col) : reinterpret_cast<void*>(encode_tensor_map);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  launches += names.at(kernel);
  const auto volume = [](dim3 size) { return size_t(size.x) * size.y * size.z; };
  for (const size_t number : {volume(config->gridDim), volume(config->blockDim), config->dynamicSmemBytes,
                              opted_in.count(kernel), size_t(config->numAttrs)})
    launches += " " + std::to_string(number);
  return launches += "\n", cudaSuccess;
}

// A launch with <<< >>> calls these four in turn.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared) { return pushed = {grid, block, shared}, 0; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, cudaSuccess; }
cudaError_t __cudaLaunchKernel(const void* kernel) { return cudaLaunchKernelExC(&pushed, kernel, nullptr); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t*,
                                              int* found) {
  return *found = 1, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*, cublasLtMatrixLayout_t,
                              const void*, cublasLtMatrixLayout_t, const void*, const void*, cublasLtMatrixLayout_t,
                              void*, cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t) {
  return CUBLAS_STATUS_SUCCESS;
}
}
