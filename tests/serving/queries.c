// Prints what the C interface says about a model with two inputs and three outputs, and how it answers wrong calls.
#include <stdio.h>

#include "trt_pipeline.h"

static void show(const char* label, trtp_shape shape) {
  printf("%s", label);
  for (int axis = 0; axis < shape.rank; ++axis) printf(" %lld", (long long)shape.sizes[axis]);
  printf("\n");
}

static void say(const char* error) { puts(error ? error : "ok"); }

int main(int argc, char** argv) {
  const trtp_engine* engine;
  const trtp_context *context, *refused;
  if (argc != 2 || trtp_load(argv[1], &engine) || trtp_prepare(engine, engine->profiles[0].opt, &context)) return 1;
  for (int i = 0; i < engine->num_outputs; ++i) {
    const trtp_tensor output = engine->outputs[i];
    printf("dtype %d padded %d bytes %zu ", output.dtype, output.padded, context->outputs[i].bytes);
    show(output.name, output.shape);
  }
  const trtp_profile last = engine->profiles[engine->num_profiles - 1];
  show("min", last.min[1]), show("opt", last.opt[1]), show("max", last.max[1]);

  static _Alignas(TRTP_ALIGNMENT) char memory[6][1 << 20];
  const void* inputs[] = {memory[0], memory[0]};
  void* outputs[] = {memory[2], memory[3], memory[4]};
  say(trtp_enqueue(context, inputs, outputs, memory[5], NULL));
  say(trtp_enqueue(context, inputs, outputs, NULL, NULL));
  say(trtp_enqueue(context, inputs, outputs, memory[3] - TRTP_ALIGNMENT, NULL));
  say(trtp_enqueue(context, (const void*[]){memory[0], memory[1] + 16}, outputs, memory[5], NULL));
  say(trtp_enqueue(context, (const void*[]){memory[0], memory[2]}, outputs, memory[5], NULL));
  say(trtp_prepare(engine, (trtp_shape[]){{.rank = 99}, {0}}, &refused));
  say(trtp_prepare(engine, NULL, &refused));
  trtp_shape shape;
  say(trtp_true_shape(context, 1, NULL, &shape));
  say(trtp_true_shape(context, 3, NULL, &shape));
  cudaSetDevice(1);
  say(trtp_enqueue(context, inputs, outputs, memory[5], NULL));
  trtp_release(refused), trtp_release(context), trtp_unload(engine);
  return 0;
}
