// A depthwise convolution in channels last: x is [N, H, W, C], the filter is [taps, C] in float32, and out is
// [N, Ho, Wo, C].
//
// A thread computes a tile of pixels for a few neighbouring channels. It loads each pixel under the tile once, with no
// branch between the loads, so that they are all in flight together. Neighbouring threads take neighbouring channels
// and then neighbouring tiles, so that they share their pixels through L1. A small filter is bound by memory, and a
// large one by its float32 arithmetic.
#include "common/tactics.cuh"
#include "conv/images.cuh"
#include "conv/window.cuh"
#include "elementwise/epilogue.cuh"
#include "layout/guarded.cuh"

constexpr int kThreads = 128, kTaps = kTapsY * kTapsX;
// The channels of a thread, whose filters it holds in registers.
constexpr int kWidth = kTaps <= 9 && kChannels % 4 == 0 ? 4 : kChannels % 2 == 0 ? 2 : 1;

struct Depthwise {
  const T* x;
  const float* filter;
  const T *bias, *residual;
  T* out;
  int height, width, out_height, out_width, padding_y, padding_x;
  int64_t threads;
  Div64 image_threads;
  Div32 tiles_down;
};

template <int N, int kRows, int kColumns>
__global__ void __launch_bounds__(kThreads) depthwise_kernel(const __grid_constant__ Depthwise p) {
  const int64_t thread = min(blockIdx.x * int64_t(kThreads) + threadIdx.x, p.threads - 1);
  const auto [image, within] = p.image_threads.divide(thread);
  const uint32_t tile = uint32_t(within) / (kChannels / N), vector = uint32_t(within) % (kChannels / N);
  const auto [across, down] = p.tiles_down.divide(tile);
  const int channel = vector * N, out_y = down * kRows, out_x = across * kColumns;
  const int top = out_y * kStrideY - p.padding_y, left = out_x * kStrideX - p.padding_x;
  const auto filter_at = [&](int tap) { return load<N>(p.filter + tap * kChannels + channel); };
  constexpr bool kHeld = kTaps <= 49;
  Vec<float, N> filter[kHeld ? kTaps : 1], acc[kRows][kColumns];
#pragma unroll
  for (int tap = 0; tap < kTaps * kHeld; ++tap) filter[tap] = filter_at(tap);
  wait_for_inputs();
  if (blockIdx.x * int64_t(kThreads) + threadIdx.x >= p.threads) return;

  const Vec<float, N> bias = p.bias ? load_floats<N>(p.bias + channel) : Vec<float, N>{};
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i) acc[i / kColumns][i % kColumns] = bias;
  const T* corner = p.x + ((int64_t(image) * p.height + top) * p.width + left) * kChannels + channel;
  constexpr int kSpanY = Down::span(kRows), kSpanX = Across::span(kColumns);
#pragma unroll
  for (int y = 0; y < kSpanY; y += kRows == 1 ? kDilationY : 1) {
    const T* row = corner + int64_t(y) * p.width * kChannels;
    const unsigned width = unsigned(top + y) < p.height ? p.width : 0;
#pragma unroll
    for (int x = 0; x < kSpanX; ++x) {
      const auto values = Guarded<T, N>(row + x * kChannels, unsigned(left + x) < width).floats();
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int tap_y = Down::tap(i / kColumns, y), tap_x = Across::tap(i % kColumns, x),
                  tap = tap_y * kTapsX + tap_x;
        if (tap_y < 0 || tap_x < 0) continue;
        const auto weights = kHeld ? filter[kHeld ? tap : 0] : filter_at(tap);
#pragma unroll
        for (int e = 0; e < N; ++e) acc[i / kColumns][i % kColumns][e] += weights[e] * values[e];
      }
    }
  }

  const int64_t first = ((int64_t(image) * p.out_height + out_y) * p.out_width + out_x) * kChannels + channel;
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int y = i / kColumns, x = i % kColumns;
    if (out_y + y < p.out_height && out_x + x < p.out_width)
      finish_and_store<Epilogue, kResidual>(acc[y][x], p.residual, p.out,
                                            first + y * int64_t(p.out_width) * kChannels + x * kChannels);
  }
}

struct Tile {
  int rows = 0, columns = 0, width = 0;
  void (*kernel)(Depthwise) = nullptr;

  template <int kRows, int kColumns, int N = kWidth>
  static Tile of() {
    return {kRows, kColumns, N, depthwise_kernel<N, kRows, kColumns>};
  }
  std::string name() const { return "tiles_of_" + std::to_string(rows) + "x" + std::to_string(columns); }
  int64_t image_threads(const Images& out) const {
    return ceil_div(out.height, rows) * ceil_div(out.width, columns) * (out.channels / width);
  }
  // Estimates the time in clock cycles, from a thread's instructions. A scheduler with few warps also waits for each.
  double cost(const Images& out) const {
    const int loads = Down::span(rows) * Across::span(columns);
    const double instructions = 100 + 3 * kTaps + loads * (6 + width) + rows * columns * width * (kTaps + 8);
    return instructions * (out.batch * image_threads(out) / (128. * sm_count()) + 2);
  }
};

// A tile of several rows pays only if its windows share their pixels.
template <bool kTall = (kTaps <= 49 && kTapsY > kStrideY && kDilationX * kDilationY <= 4)>
std::vector<Tile> tiles() {
  std::vector<Tile> all{Tile::of<1, 4>(), Tile::of<1, 7>()};
  if constexpr (kTall) all.insert(all.end(), {Tile::of<2, 4>(), Tile::of<2, 7>(), Tile::of<4, 4>(), Tile::of<4, 7>()});
  return all;
}

std::vector<Tile> tactics(const Call&) { return tiles(); }

void launch(const Call& call) {
  const Images in = Images::of_channels_last(call.x), out = Images::of_channels_last(call.out);
  if (out.count() == 0) return;
  require(std::max(in.area(), out.area()) < 1 << 30 && std::max(in.width, out.area()) * in.channels <= INT32_MAX &&
              in.channels < 1 << 20,
          "an image has more than 2^30 pixels, 2^31 values or 2^20 channels");
  Depthwise p{call.x.as<T>(), call.filter.as<float>(), call.bias.as<T>(), call.residual.as<T>(), call.out.as<T>()};
  p.height = in.height, p.width = in.width;
  p.out_height = out.height, p.out_width = out.width;
  p.padding_y = call.attrs.padding_y, p.padding_x = call.attrs.padding_x;
  Tile tile = selected_tactic(call);
  if (!aligned(kWidth * sizeof(T), p.x, p.bias, p.residual, p.out)) {
    tile = Tile::of<1, 4, 1>();
  } else if (!tile.kernel) {
    const auto all = tiles();
    tile = *std::min_element(all.begin(), all.end(), [&](auto& a, auto& b) { return a.cost(out) < b.cost(out); });
  }
  p.tiles_down = ceil_div(out.height, tile.rows);
  p.image_threads = tile.image_threads(out), p.threads = out.batch * p.image_threads.value;
  enqueue(tile.kernel, {ceil_div(p.threads, kThreads), kThreads}, call.stream, p);
}
