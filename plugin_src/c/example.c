// Runs an exported model as a CUDA graph.
//
//   example FOLDER [SHAPE]... < inputs.bin > outputs.bin
//
// Give each input's shape, as in 1,3,224,224, or none for the first profile's opt. The inputs are read from standard
// input as raw bytes, one after another, and the outputs are written to standard output in the same way.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "trt_pipeline.h"

enum { RUNS = 100 };

static void check(const char* error) {
  if (!error) return;
  fprintf(stderr, "error: %s\n", error);
  exit(1);
}

static void check_cuda(cudaError_t status) { check(status == cudaSuccess ? NULL : cudaGetErrorString(status)); }

static void* host_memory(size_t bytes) {
  void* memory = malloc(bytes ? bytes : 1);
  check(memory ? NULL : "out of memory");
  return memory;
}

static trtp_shape parse_shape(char* text) {
  trtp_shape shape = {0};
  while (*text) {
    check(shape.rank < TRTP_MAX_RANK && '0' <= *text && *text <= '9' ? NULL : "write a shape as in 1,3,224,224");
    shape.sizes[shape.rank++] = strtoll(text, &text, 10);
    if (*text == ',') ++text;
  }
  return shape;
}

static void print_shape(const char* side, const char* name, trtp_shape shape) {
  fprintf(stderr, "%s %s: [", side, name);
  for (int axis = 0; axis < shape.rank; ++axis)
    fprintf(stderr, "%s%lld", axis ? ", " : "", (long long)shape.sizes[axis]);
  fprintf(stderr, "]\n");
}

static double milliseconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(int argc, char** argv) {
  check(argc > 1 ? NULL : "usage: example FOLDER [SHAPE]... < inputs.bin > outputs.bin");
  const trtp_engine* engine;
  check(trtp_load(argv[1], &engine));
  const int num_inputs = engine->num_inputs, num_outputs = engine->num_outputs;

  check(argc == 2 || argc == 2 + num_inputs ? NULL : "give a shape for every input, or for none");
  trtp_shape shapes[num_inputs];
  for (int i = 0; i < num_inputs; ++i) shapes[i] = argc > 2 ? parse_shape(argv[2 + i]) : engine->profiles[0].opt[i];
  const trtp_context* context;
  check(trtp_prepare(engine, shapes, &context));

  cudaStream_t stream;
  check_cuda(cudaStreamCreate(&stream));
  void *inputs[num_inputs], *outputs[num_outputs], *scratch;
  check_cuda(cudaMalloc(&scratch, context->scratch_bytes));
  for (int i = 0; i < num_outputs; ++i) check_cuda(cudaMalloc(&outputs[i], context->outputs[i].bytes));
  for (int i = 0; i < num_inputs; ++i) {
    const trtp_tensor input = context->inputs[i];
    print_shape("input", input.name, input.shape);
    void* host = host_memory(input.bytes);
    check(fread(host, 1, input.bytes, stdin) == input.bytes ? NULL : "standard input is shorter than the inputs");
    check_cuda(cudaMalloc(&inputs[i], input.bytes));
    check_cuda(cudaMemcpyAsync(inputs[i], host, input.bytes, cudaMemcpyHostToDevice, stream));
    check_cuda(cudaStreamSynchronize(stream));
    free(host);
  }
  check(getchar() == EOF ? NULL : "standard input is longer than the inputs");

  // The first run lets the libraries finish setting up, and the second is captured.
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  check(trtp_enqueue(context, (const void* const*)inputs, outputs, scratch, stream));
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  check(trtp_enqueue(context, (const void* const*)inputs, outputs, scratch, stream));
  check_cuda(cudaStreamEndCapture(stream, &graph));
  check_cuda(cudaGraphInstantiate(&replay, graph, 0));

  double each = 0;
  for (int round = 0; round < 2; ++round) {  // the first round warms the GPU up
    const double start = milliseconds();
    for (int run = 0; run < RUNS; ++run) check_cuda(cudaGraphLaunch(replay, stream));
    check_cuda(cudaStreamSynchronize(stream));
    each = (milliseconds() - start) / RUNS;
  }

  // Where a length depends on data, the output is padded, and the counts give its true shape.
  const int num_results = num_outputs - engine->num_counts;
  int64_t counts[engine->num_counts + 1];
  for (int i = 0; i < engine->num_counts; ++i)
    check_cuda(cudaMemcpy(&counts[i], outputs[num_results + i], sizeof *counts, cudaMemcpyDeviceToHost));
  for (int i = 0; i < num_results; ++i) {
    const trtp_tensor output = context->outputs[i];
    trtp_shape shape;
    check(trtp_true_shape(context, i, counts, &shape));
    print_shape("output", output.name, shape);
    if (output.padded) print_shape("  written with the padding of", output.name, output.shape);
    void* host = host_memory(output.bytes);
    check_cuda(cudaMemcpy(host, outputs[i], output.bytes, cudaMemcpyDeviceToHost));
    check(fwrite(host, 1, output.bytes, stdout) == output.bytes && !fflush(stdout) ? NULL : "cannot write the outputs");
    free(host);
  }
  fprintf(stderr, "%.4f ms for each run\n", each);

  check_cuda(cudaGraphExecDestroy(replay));
  check_cuda(cudaGraphDestroy(graph));
  for (int i = 0; i < num_inputs; ++i) check_cuda(cudaFree(inputs[i]));
  for (int i = 0; i < num_outputs; ++i) check_cuda(cudaFree(outputs[i]));
  check_cuda(cudaFree(scratch));
  check_cuda(cudaStreamDestroy(stream));
  trtp_release(context);
  trtp_unload(engine);
  return 0;
}
