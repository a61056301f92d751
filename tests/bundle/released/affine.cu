// y = x * scale + shift, with the optional hooks for state and tactics. A tactic is a size of block.
struct State {
  int threads[3] = {256, 32, 64};
};

std::shared_ptr<void> create() { return std::make_shared<State>(); }

int tactics(const Call&) { return 2; }

__global__ void kernel(const T* x, const T* scale, T* y, int64_t count, int64_t columns, Attrs attrs) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < count) y[i] = T(float(x[i]) * float(scale[i % columns]) + attrs.shift);
}

void launch(const Call& call) {
  require(call.tactic <= 2, "there is no such tactic");
  const int threads = call.created<State>().threads[call.tactic];
  const int64_t count = call.x.count();
  kernel<<<ceil_div(count, threads), threads, 0, call.stream>>>(call.x.as<T>(), call.scale.as<T>(), call.y.as<T>(),
                                                                count, call.x.dim(1), call.attrs);
}
