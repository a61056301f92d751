// Launches a generated `Formula` for every element of its results. Bound by memory.
//
// A thread computes one vector of kWidth elements. Where sizes or addresses rule vectors out, it computes kTogether
// single elements instead, and stores them only after it has loaded all their operands.
constexpr int kThreads = 256;

template <int N, int kCount>
__device__ void compute_and_store(const Formula& formula, Index first, Index count) {
  const auto store_results = formula.compute<N>(first < count ? first : 0);
  if constexpr (kCount > 1) compute_and_store<N, kCount - 1>(formula, first + kThreads * N, count);
  if (first < count) store_results();
}

template <int N, int kCount>
__global__ void __launch_bounds__(kThreads) elementwise_kernel(const __grid_constant__ Formula formula, Index count) {
  wait_for_inputs();
  compute_and_store<N, kCount>(formula, (Index(blockIdx.x) * kThreads * kCount + threadIdx.x) * N, count);
}

void launch(const Call& call) {
  const Formula formula = Formula::of(call);
  with_width<kWidth>(formula.vectorizes(), [&](auto width) {
    constexpr int N = decltype(width)::value, kCount = N > 1 ? 1 : kTogether;
    enqueue(elementwise_kernel<N, kCount>, {ceil_div(call.attrs.count, kThreads * kCount * N), kThreads}, call.stream,
            formula, Index(call.attrs.count));
  });
}
