// Runs a model that `trt-pipeline export c` wrote, from C or C++. Compile trt_pipeline.cpp into the program.
//
// A function that can fail returns null on success, or else a message, which lasts until the thread's next call.
// The structs that the functions return belong to the library: read them, but pass on only their pointers.
#pragma once

#include <cuda_runtime_api.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TRTP_MAX_RANK = 8, TRTP_ALIGNMENT = 256 };

typedef enum {
  TRTP_FLOAT32,
  TRTP_FLOAT16,
  TRTP_BFLOAT16,
  TRTP_INT8,
  TRTP_INT32,
  TRTP_INT64,
  TRTP_UINT8,
  TRTP_BOOL
} trtp_dtype;

typedef struct {
  int32_t rank;
  int64_t sizes[TRTP_MAX_RANK];
} trtp_shape;

// An input or an output. Its elements are contiguous, in row-major order.
typedef struct {
  const char* name;  // UTF-8
  trtp_dtype dtype;
  trtp_shape shape;  // in an engine, a dynamic axis is -1
  size_t bytes;      // in an engine, 0
  int padded;        // whether a length depends on data, so that `shape` is an upper bound: see trtp_true_shape
} trtp_tensor;

// A range of shapes that the engine was built for. Each array has one shape for each input.
typedef struct {
  const trtp_shape *min, *opt, *max;
} trtp_profile;

// A model whose weights are on one GPU. Threads may share it.
typedef struct {
  int32_t num_inputs, num_outputs, num_profiles;
  int32_t num_counts;  // this many of the outputs, at the end, are counts: int64 tensors of one element
  const trtp_tensor *inputs, *outputs;
  const trtp_profile* profiles;
} trtp_engine;

// An engine's launches at one set of input shapes. One thread at a time may use it.
typedef struct {
  const trtp_tensor *inputs, *outputs;
  size_t scratch_bytes;  // of the activations and workspaces; never 0
} trtp_context;

// Checks the exported files in `folder`, and loads the model onto the thread's current device.
const char* trtp_load(const char* folder, const trtp_engine** engine);

// Frees the weights. Release the engine's contexts first. Null is ignored.
void trtp_unload(const trtp_engine* engine);

// Checks the shapes, of which there is one for each input, and prepares the launches.
const char* trtp_prepare(const trtp_engine* engine, const trtp_shape* shapes, const trtp_context** context);

// Frees a context. Its runs must have finished, and a graph that captured one must not be launched again.
// Null is ignored.
void trtp_release(const trtp_context* context);

// Enqueues one run, which does not modify the inputs. The buffers are on the engine's device, have the sizes that the
// context gives, and are aligned to TRTP_ALIGNMENT, as those from cudaMalloc are. Only inputs may overlap each other.
//
// It neither allocates on the GPU nor synchronises, so it can be captured in a CUDA graph. Run a context once before
// capturing it, because CUDA and cuBLASLt finish setting up on a kernel's first launch.
const char* trtp_enqueue(const trtp_context* context, const void* const* inputs, void* const* outputs, void* scratch,
                         cudaStream_t stream);

// Gives the true shape of an output, which is the leading part of the padded one along each axis. `counts` holds, on
// the host, the values of the engine's counts after a run. It may be null if the engine has none.
const char* trtp_true_shape(const trtp_context* context, int32_t output, const int64_t* counts, trtp_shape* shape);

#ifdef __cplusplus
}
#endif
