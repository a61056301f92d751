// cast, add, mul, relu, sigmoid and gelu. `Function` names the one to build.
#include "common/pointwise.cuh"

struct Cast {
  __device__ float operator()(float x) const { return x; }
};
struct Add {
  __device__ float operator()(float x, float y) const { return x + y; }
};
struct Mul {
  __device__ float operator()(float x, float y) const { return x * y; }
};
struct Relu {
  __device__ float operator()(float x) const { return x < 0.f ? 0.f : x; }
};
struct Sigmoid {
  __device__ float operator()(float x) const { return 1.f / (1.f + expf(-x)); }
};

struct ErfGelu : Gelu<Out> {};

void launch(const Call& call) { pointwise<In, Out, kArity>(call.inputs, call.outputs[0], Function{}, call.stream); }
