// A convolution in channels last on Hopper: x is [N, H, W, C], the filter is [O, taps * C], and out is [N, Ho, Wo, O].
// The pixels of x and out are whole 16 bytes. In 8 bits, x, the residual and out each have one calibrated scale.
//
// It is the GEMM of gemm/sm90.cuh, whose rows of `a` TMA gathers in its im2col mode. A box holds kBoxBytes of one
// tap, and a step takes one box or two. Channels past the last read as zeros, so the filter needs no padding, but TMA
// is slow to fill such a box. With few outputs it is bound by the bandwidth of L2, from which each pixel comes once
// for each tap.
#include "common/tactics.cuh"
#include "conv/images.cuh"
#include "gemm/sm90.cuh"

struct Problem : GemmProblem<Q, Out, kResidual ? kWithResidual : kPlain, T, Epilogue> {
  using Residual = ::Residual;
  static constexpr bool kImplicit = true;
  static constexpr int kBoxBytes = ::kBoxBytes, kBoxChannels = kBoxBytes / sizeof(Q), kBoxes = 128 / kBoxBytes;
  const Residual* residual;
  float residual_step, inverse_out_step;
  WindowStarts y, x;
  int batch, channels, taps, dilation_y, dilation_x;
  Div32 out_width, out_height, taps_x, boxes_per_tap;

  int64_t steps() const { return ceil_div(int64_t(taps) * boxes_per_tap.value, kBoxes); }
  CUtensorMap map_of_a(int rows) const { return im2col_map(a, batch, y, x, channels, rows, kBoxBytes); }

  __device__ float epilogue(float acc, float scale, float bias, float residual) const {
    const float value =
        GemmProblem::epilogue(acc, scale, bias, sizeof(Residual) == 1 ? residual * residual_step : residual);
    return sizeof(Out) == 1 ? value * inverse_out_step : value;
  }

  struct Pixel {
    int image, y, x;
  };
  __device__ Pixel window_start(int row) const {
    const auto [line, across] = out_width.divide(row);
    const auto [image, down] = out_height.divide(line);
    return {int(image), y.first + int(down) * y.stride, x.first + int(across) * x.stride};
  }
  __device__ void load_a(const CUtensorMap& map, Barrier& done, uint8_t* to, int row, int rows, int step) const {
    const Pixel start = window_start(row);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const auto [tap, block] = boxes_per_tap.divide(step * kBoxes + box);
      const auto [i, j] = taps_x.divide(min(int(tap), taps - 1));  // past the last tap, the filter reads as zeros
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map, reinterpret_cast<uint64_t*>(&done), to + box * rows * kBoxBytes,
                                          kBoxChannels * block, start.x, start.y, start.image, j * dilation_x,
                                          i * dilation_y);
    }
  }
  __device__ void load_b(const CUtensorMap& map, Barrier& done, void* to, int row, int step) const {
    const auto [tap, block] = boxes_per_tap.divide(step * kBoxes);
    tma_load(map, done, to, tap * channels + kBoxChannels * block, row);
  }
};

// This takes what TMA cannot, such as a misaligned tensor. It is slow: a thread computes one result by itself.
__global__ void __launch_bounds__(256) direct_kernel(const __grid_constant__ Problem p) {
  wait_for_inputs();
  const int64_t at = blockIdx.x * int64_t(256) + threadIdx.x, output = at % p.n;
  if (at >= p.m * p.n) return;
  const auto start = p.window_start(at / p.n);
  float sum = 0;
  for (int tap = 0; tap < p.taps; ++tap) {
    const auto [i, j] = p.taps_x.divide(tap);
    const int y = start.y + i * p.dilation_y, x = start.x + j * p.dilation_x;
    if (unsigned(y) >= p.y.length || unsigned(x) >= p.x.length) continue;
    const Q* pixel = p.a + ((int64_t(start.image) * p.y.length + y) * p.x.length + x) * p.channels;
    for (int c = 0; c < p.channels; ++c) sum += float(pixel[c]) * float(p.b[output * p.k + tap * p.channels + c]);
  }
  const float value = p.epilogue(sum, p.alpha * p.column_scale(0, output), p.bias ? float(p.bias[output]) : 0.f,
                                 kResidual ? float(p.residual[at]) : 0.f);
  p.out[at] = convert<Out>(Vec<float, 1>{value})[0];
}

using sm90::Tile;
using Tiles =
    sm90::TileList<Tile<2, 128, 1, 2>, Tile<2, 64, 1, 2>, Tile<1, 64, 1, 2>, Tile<1, 32, 1, 2>, Tile<2, 128, 2, 1>,
                   Tile<2, 64, 2, 1>, Tile<1, 256, 2, 1>, Tile<1, 128, 2, 1>, Tile<1, 96, 2, 1>, Tile<1, 128, 3, 1>>;

Problem problem_of(const Call& call) {
  const Attrs& a = call.attrs;
  const Images in = Images::of_channels_last(call.x), out = Images::of_channels_last(call.out);
  Problem p{{call.x.as<Q>(), call.filter.as<Q>(), call.out.as<Out>(), call.out.rows(), out.channels, call.filter.dim(1),
             call.bias.as<T>(), nullptr, /*constant_b=*/true}};
  p.residual = call.residual.as<Residual>(), p.b_scales = call.scales.as<float>();
  p.alpha = a.step, p.residual_step = a.residual_step, p.inverse_out_step = 1 / a.out_step;
  p.y = {int(in.height), -int(a.padding_y), int(a.strides[0]), int(out.height)};
  p.x = {int(in.width), -int(a.padding_x), int(a.strides[1]), int(out.width)};
  p.batch = in.batch, p.channels = in.channels, p.taps = a.taps[0] * a.taps[1], p.taps_x = a.taps[1];
  p.dilation_y = a.dilations[0], p.dilation_x = a.dilations[1];
  p.out_width = out.width, p.out_height = out.height;
  p.boxes_per_tap = ceil_div(in.channels, Problem::kBoxChannels);
  return p;
}

auto tactics(const Call&) { return Tiles::tactics(); }

void launch(const Call& call) {
  if (call.out.count() == 0) return;
  require(std::max({call.x.rows(), call.out.rows(), call.filter.dim(1)}) < INT32_MAX - 256,
          "the batch has 2^31 pixels or more");
  const Problem p = problem_of(call);
  if (call.x.count() && p.y.fits_tma() && p.x.fits_tma() && aligned(16, p.a, p.b, p.out, p.residual))
    return Tiles::launch(p, selected_tactic(call), call.stream);
  enqueue(direct_kernel, {ceil_div(call.out.count(), 256), 256}, call.stream, p);
}
