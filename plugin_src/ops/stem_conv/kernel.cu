// The convolution of an image with at most four channels, as at the start of a network. x has the type In, and is NHWC
// if kReadsLast and otherwise NCHW. out is NHWC.
//
// A block computes kOutputs channels of 8 x 16 pixels, and a warp two of the rows. The pixels under them are staged in
// shared memory with four channels each, so a lane's part of an A fragment is one tap of one pixel, and four taps make
// a step of mma.sync. The filter's outputs are permuted so that a lane ends up with 8 neighbouring channels. A large
// filter is bound by the bandwidth of shared memory, and a small one by writing the result.
#include "arch/sm80/mma.cuh"
#include "conv/images.cuh"
#include "conv/window.cuh"
#include "elementwise/epilogue.cuh"

constexpr int kThreads = 128, kRows = 8, kColumns = 16, kTaps = kTapsY * kTapsX, kSteps = ceil_div(kTaps, 4);
constexpr int kPitch = Across::span(kColumns), kPixels = Down::span(kRows) * kPitch;

struct Stem {
  const In* x;
  const uint4* filter;
  const T *bias, *residual;
  T* out;
  int height, width, out_height, out_width, outputs, padding_y, padding_x;
  Div32 chunks, tiles_across, tiles_down;
  bool wide;  // whether 8 channels can be stored at once
};

__device__ void stage(uint2 (&pixels)[kPixels], const Stem& p, int image, int top, int left) {
  const In* x = p.x + int64_t(image) * p.height * p.width * kChannels;
  const int pixel_stride = kReadsLast ? kChannels : 1, channel_stride = kReadsLast ? 1 : p.height * p.width;
  constexpr int kEach = ceil_div(kPixels, kThreads), kTogether = kEach < 8 ? kEach : 8;
  for (int first = threadIdx.x; first < kPixels; first += kTogether * kThreads) {
    In values[kTogether][4] = {};
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int pixel = first + i * kThreads, y = top + pixel / kPitch, column = left + pixel % kPitch;
      if (pixel >= kPixels || unsigned(y) >= p.height || unsigned(column) >= p.width) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) values[i][c] = x[(y * p.width + column) * pixel_stride + c * channel_stride];
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const auto& [a, b, c, d] = values[i];
      if (first + i * kThreads < kPixels) pixels[first + i * kThreads] = {pack<T>(a, b), pack<T>(c, d)};
    }
  }
}

__global__ void __launch_bounds__(kThreads) stem_kernel(const __grid_constant__ Stem p) {
  __shared__ uint2 pixels[kPixels];
  const auto [tile, chunk] = p.chunks.divide(blockIdx.x);
  const auto [strip, across] = p.tiles_across.divide(tile);
  const auto [image, down] = p.tiles_down.divide(strip);
  const int lane = threadIdx.x % 32, own_row = threadIdx.x / 32 * 2;
  const uint4* filter = p.filter + chunk * (kSteps * kOutputs * 2);
  wait_for_inputs();
  stage(pixels, p, image, down * kRows * kStrideY - p.padding_y, across * kColumns * kStrideX - p.padding_x);
  __syncthreads();

  float acc[2][kOutputs / 8][4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int tap = 4 * step + lane % 4;
    const int first = (own_row * kStrideY + tap / kTapsX * kDilationY) * kPitch + tap % kTapsX * kDilationX;
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pixel = first + i / 2 * kStrideY * kPitch + (i % 2 * 8 + lane / 4) * kStrideX;
      const uint2 channels = tap < kTaps ? pixels[pixel] : uint2{};
      a[i / 2][i % 2] = channels.x, a[i / 2][2 + i % 2] = channels.y;
    }
#pragma unroll
    for (int j = 0; j < kOutputs / 16; ++j) {
      const uint4 b = __ldg(filter + (step * (kOutputs / 16) + j) * 32 + lane);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        mma<T>(acc[row][2 * j], a[row], b.x, b.y);
        mma<T>(acc[row][2 * j + 1], a[row], b.z, b.w);
      }
    }
  }

#pragma unroll
  for (int group = 0; group < kOutputs / 32; ++group) {
    const int channel = chunk * kOutputs + 32 * group + lane % 4 * 8;
    if (channel >= p.outputs) break;
    Vec<float, 8> bias{};
    if (p.bias && p.wide) bias = load_floats<8>(p.bias + channel);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int y = down * kRows + own_row + i / 2, x = across * kColumns + i % 2 * 8 + lane / 4;
      if (y >= p.out_height || x >= p.out_width) continue;
      const int64_t at = ((int64_t(image) * p.out_height + y) * p.out_width + x) * p.outputs + channel;
      Vec<float, 8> values;
#pragma unroll
      for (int e = 0; e < 8; ++e) values[e] = acc[i / 2][4 * group + e / 2][i % 2 * 2 + e % 2] + bias[e];
      if (p.wide) {
        finish_and_store<Epilogue, kResidual>(values, p.residual, p.out, at);
        continue;
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (channel + e >= p.outputs) break;
        const Vec<float, 1> value{values[e] + (p.bias ? float(p.bias[channel + e]) : 0.f)};
        finish_and_store<Epilogue, kResidual>(value, p.residual, p.out, at + e);
      }
    }
  }
}

void launch(const Call& call) {
  const Images in = kReadsLast ? Images::of_channels_last(call.x) : Images::of(call.x);
  const Images out = Images::of_channels_last(call.out);
  if (out.count() == 0) return;
  require(std::max(in.area(), out.area()) < 1 << 29, "an image has more than 2^29 pixels");
  Stem p{call.x.as<In>(), call.filter.as<uint4>(), call.bias.as<T>(), call.residual.as<T>(), call.out.as<T>()};
  p.height = in.height, p.width = in.width, p.out_height = out.height, p.out_width = out.width;
  p.outputs = out.channels, p.padding_y = call.attrs.padding_y, p.padding_x = call.attrs.padding_x;
  p.chunks = ceil_div(out.channels, kOutputs);
  p.tiles_across = ceil_div(out.width, kColumns), p.tiles_down = ceil_div(out.height, kRows);
  p.wide = out.channels % 8 == 0 && aligned(16, p.bias, p.residual, p.out);
  const int64_t blocks = out.batch * p.tiles_down.value * p.tiles_across.value * p.chunks.value;
  enqueue(stem_kernel, {blocks, kThreads}, call.stream, p);
}
