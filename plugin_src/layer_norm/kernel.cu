// LayerNorm over rows of kChannels, with float32 statistics in two passes. Inputs: x, weight, bias.
// With kMerge, each row is gathered from four tokens as patch_merging would.
//
// A group of lanes holds a row in registers, so memory is read once and bounds the speed. Longer rows are read again.
#include "common/windows.cuh"

constexpr int kThreads = 128;
constexpr int kPart = kMerge ? kChannels / 4 : kChannels;

template <int kWidth>
struct Layout {
  static constexpr int kVectors = kChannels / kWidth;
  static constexpr int kLanes = kVectors > 64 ? 32 : kVectors > 32 ? 16 : kVectors > 16 ? 8 : 4;
  static constexpr int kEach = ceil_div(kVectors, kLanes);
  static constexpr bool kHeld = kEach <= 16;
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    layer_norm_kernel(const T* x, const T* weight, const T* bias, T* out, int64_t rows, float epsilon, MergeGrid grid) {
  using L = Layout<kWidth>;
  const int lane = threadIdx.x % L::kLanes;
  const int64_t own = blockIdx.x * int64_t(kThreads / L::kLanes) + threadIdx.x / L::kLanes, row = min(own, rows - 1);
  x += (kMerge ? grid.first_row(row) : row) * kPart;
  const auto each = [&](auto body) {
#pragma unroll(L::kHeld ? L::kEach : 4)
    for (int i = 0; i < L::kEach; ++i) {
      const int column = (i * L::kLanes + lane) * kWidth;
      if (L::kVectors % L::kLanes == 0 || column < kChannels) body(L::kHeld ? i : 0, column);
    }
  };
  const auto read = [&](int column) {
    return load<kWidth>(x + (kMerge ? grid.step(column / kPart) * kPart + column % kPart : column));
  };
  if (blockIdx.x == 0) {  // from every block, these would queue up at one slice of L2
    for (int column = threadIdx.x * 32; column < kChannels; column += kThreads * 32) {
      prefetch(weight + column);
      if (bias) prefetch(bias + column);
    }
  }
  wait_for_inputs();

  Vec<T, kWidth> held[L::kHeld ? L::kEach : 1];
  if constexpr (L::kHeld) each([&](int i, int column) { held[i] = read(column); });
  const auto values = [&](int i, int column) { return convert<float>(L::kHeld ? held[i] : read(column)); };
  float sum = 0, squares = 0;
  each([&](int i, int column) {
    for (float value : values(i, column).at) sum += value;
  });
  const float mean = lanes_sum<L::kLanes>(sum) / kChannels;
  each([&](int i, int column) {
    for (float value : values(i, column).at) squares += (value - mean) * (value - mean);
  });
  const float scale = rsqrtf(lanes_sum<L::kLanes>(squares) / kChannels + epsilon);
  if (own >= rows) return;
  each([&](int i, int column) {
    auto result = values(i, column);
    const auto gain = load_floats<kWidth>(weight + column);
    const auto offset = bias ? load_floats<kWidth>(bias + column) : Vec<float, kWidth>{};
#pragma unroll
    for (int e = 0; e < kWidth; ++e) result[e] = (result[e] - mean) * scale * gain[e] + offset[e];
    store(out + row * kChannels + column, convert<T>(result));
  });
}

void launch(const Call& call) {
  const Tensor *in = call.inputs, &out = call.outputs[0];
  constexpr int kWide = kPart * sizeof(T) % 16 == 0 ? 16 / sizeof(T) : 1;
  with_width<kWide>(aligned(16, in[0].data, in[1].data, in[2].data, out.data), [&](auto width) {
    enqueue(layer_norm_kernel<width.value>, {ceil_div(out.rows(), kThreads / Layout<width.value>::kLanes), kThreads},
            call.stream, in[0].as<T>(), in[1].as<T>(), in[2].as<T>(), out.as<T>(), out.rows(), call.attrs.epsilon,
            MergeGrid{call.attrs.width / 2});
  });
}
