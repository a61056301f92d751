// A depthwise convolution in channels last: x is [N, H, W, C], the filter is [kernel_height, kTaps, C], and out is
// [N, Ho, Wo, C]. kTaps, kStride and kDilation are those along the width.
//
// A thread computes a strip of neighbouring pixels in one row, for four channels. For each row of the filter it holds
// the weights in registers, and loads each pixel under the strip once. Neighbouring threads take neighbouring channels
// and then neighbouring rows, so that they share their pixels through L1. A small filter is bound by memory, and a
// large one by its float32 arithmetic.
#include "common/tactics.cuh"
#include "conv/images.cuh"
#include "elementwise/epilogue.cuh"

constexpr int kThreads = 128;

struct Depthwise {
  const T *x, *filter, *bias, *residual;
  T* out;
  int channels, height, width, out_width;
  int kernel_height, stride_y, dilation_y, padding_y, padding_x;
  int64_t threads;
  Div64 image_threads;
  Div32 vectors, out_height;
};

template <int N, int kStrip>
__global__ void __launch_bounds__(kThreads) depthwise_kernel(const __grid_constant__ Depthwise p) {
  constexpr int kSpan = (kStrip - 1) * kStride + (kTaps - 1) * kDilation + 1;
  const int64_t thread = blockIdx.x * int64_t(kThreads) + threadIdx.x;
  const auto [image, within] = p.image_threads.divide(thread);
  const auto [rest, vector] = p.vectors.divide(within);
  const auto [strip, out_y] = p.out_height.divide(rest);
  const int channel = vector * N, out_x = strip * kStrip, left = out_x * kStride - p.padding_x;
  wait_for_inputs();
  if (thread >= p.threads) return;

  const Vec<float, N> bias = p.bias ? load_floats<N>(p.bias + channel) : Vec<float, N>{};
  Vec<float, N> acc[kStrip];
#pragma unroll
  for (auto& one : acc) one = bias;
  for (int i = 0; i < p.kernel_height; ++i) {
    const int y = int(out_y) * p.stride_y + i * p.dilation_y - p.padding_y;
    if (y < 0 || y >= p.height) continue;
    Vec<float, N> weights[kTaps];
#pragma unroll
    for (int j = 0; j < kTaps; ++j) weights[j] = load_floats<N>(p.filter + (i * kTaps + j) * p.channels + channel);
    const T* row = p.x + ((int64_t(image) * p.height + y) * p.width + left) * p.channels + channel;
#pragma unroll
    for (int column = 0; column < kSpan; ++column) {
      const bool inside = unsigned(left + column) < unsigned(p.width);
      const auto values = convert<float>(inside ? load<N>(row + column * p.channels) : Vec<T, N>{});
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        const int origin = column - j * kDilation;
        if (origin < 0 || origin % kStride != 0 || origin / kStride >= kStrip) continue;
#pragma unroll
        for (int e = 0; e < N; ++e) acc[origin / kStride][e] += weights[j][e] * values[e];
      }
    }
  }

  const int64_t first = ((int64_t(image) * p.out_height.value + out_y) * p.out_width + out_x) * p.channels + channel;
#pragma unroll
  for (int pixel = 0; pixel < kStrip; ++pixel) {
    if (out_x + pixel >= p.out_width) break;
    finish_and_store<Epilogue, kResidual>(acc[pixel], p.residual, p.out, first + pixel * p.channels);
  }
}

struct Strip {
  int pixels = 0;
  std::string name() const { return "strips_of_" + std::to_string(pixels); }
};

std::vector<Strip> tactics(const Call&) { return {{7}, {4}, {2}}; }

// Returns the longest strip that wastes little of a row, and leaves enough threads to fill the GPU.
inline Strip default_strip(const Call& call, const Images& out) {
  for (const Strip& strip : tactics(call)) {
    const bool fits = 8 * round_up(out.width, strip.pixels) <= 9 * out.width;
    if (fits && out.count() / (4 * strip.pixels) >= 256 * sm_count()) return strip;
  }
  return {2};
}

void launch(const Call& call) {
  const Attrs& a = call.attrs;
  const Images in = Images::of_channels_last(call.x), out = Images::of_channels_last(call.out);
  if (out.count() == 0) return;
  require(std::max(in.area(), out.area()) < 1 << 30 && out.area() * out.channels <= INT32_MAX && in.channels < 1 << 20,
          "an image has more than 2^30 pixels, 2^31 values or 2^20 channels");
  Depthwise p{call.x.as<T>(), call.filter.as<T>(), call.bias.as<T>(), call.residual.as<T>(), call.out.as<T>()};
  p.channels = in.channels, p.height = in.height, p.width = in.width;
  p.out_height = out.height, p.out_width = out.width;
  p.kernel_height = a.kernel_height, p.stride_y = a.stride_y, p.dilation_y = a.dilation_y;
  p.padding_y = a.padding_y, p.padding_x = a.padding_x;
  const Strip chosen = selected_tactic(call);
  const int pixels = (chosen.pixels ? chosen : default_strip(call, out)).pixels;
  with_width<4>(p.channels % 4 == 0 && aligned(4 * sizeof(T), p.x, p.filter, p.bias, p.residual, p.out),
                [&](auto width) {
                  constexpr int N = decltype(width)::value;
                  p.vectors = p.channels / N;
                  p.image_threads = ceil_div(out.width, pixels) * out.height * p.vectors.value;
                  p.threads = out.batch * p.image_threads.value;
                  const auto kernel = pixels == 7   ? depthwise_kernel<N, 7>
                                      : pixels == 4 ? depthwise_kernel<N, 4>
                                                    : depthwise_kernel<N, 2>;
                  enqueue(kernel, {ceil_div(p.threads, kThreads), kThreads}, call.stream, p);
                });
}
