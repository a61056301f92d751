// Patch embedding with 4 x 4 patches, fused with a LayerNorm: an image [B, kChannels, H, W] of type In gives tokens [B,
// H * W / 16, kEmbed]. The weight is [kEmbed, kChannels, 4, 4], and the float32 vectors [3, kEmbed] are the bias, the
// norm's weight and the norm's bias.
//
// A warp takes 16 patches. One channel of a patch is one MMA step with a K of 16, so lanes read the image straight into
// A fragments. The weight's rows are taken in an order that leaves each lane 8 neighbouring results. The kernel is
// bound by memory: the image is read once and the tokens are written once.
#include "arch/sm80/mma.cuh"

constexpr int kTiles = kEmbed / 8, kThreads = 128;

// A float32 pixel is multiplied as its 16-bit value plus the remainder. Rounding it would be the largest error of
// Swin's feature maps on photos.
constexpr int kTerms = sizeof(In) == 4 ? 2 : 1;

template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    patch_embed_norm_kernel(const In* image, const T* weight, const float* vectors, T* out, int64_t tokens,
                            Div64 per_image, Div32 across, float epsilon) {
  __shared__ Vec<T, 4> fragments[kChannels][kTiles][32];
  __shared__ __align__(16) float constants[3][kEmbed];
  const int lane = threadIdx.x % 32, quad = lane % 4;
  for (int i = threadIdx.x / 32; i < kChannels * kTiles; i += kThreads / 32) {
    const int channel = i / kTiles, tile = i % kTiles, row = tile / 4 * 32 + lane / 8 * 8 + tile % 4 * 2 + lane / 4 % 2;
    fragments[channel][tile][lane] = load<4>(weight + (row * kChannels + channel) * 16 + quad * 4);
  }
  for (int i = threadIdx.x; i < 3 * kEmbed; i += kThreads) constants[i / kEmbed][i % kEmbed] = vectors[i];
  __syncthreads();
  wait_for_inputs();

  const int64_t plane = 16 * per_image.value, stride = gridDim.x * int64_t(kThreads / 2);
  for (int64_t first = blockIdx.x * int64_t(kThreads / 2) + threadIdx.x / 32 * 16; first < tokens; first += stride) {
    uint32_t pixels[kTerms][kChannels][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [picture, token] = per_image.divide(min(first + half * 8 + lane / 4, tokens - 1));
      const auto [y, x] = across.divide(token);
      const In* from = image + picture * kChannels * plane + ((4 * y + quad) * int64_t(across.value) + x) * 4;
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel) {
        Vec<In, 4> four;
#pragma unroll
        for (int e = 0; e < 4; e += kWidth) store(&four[e], load<kWidth>(from + channel * plane + e));
        auto rest = convert<float>(four);
#pragma unroll
        for (auto& term : pixels) {
          const auto rounded = convert<T>(rest);
          term[channel][half] = reinterpret_cast<const uint2&>(rounded).x;
          term[channel][2 + half] = reinterpret_cast<const uint2&>(rounded).y;
#pragma unroll
          for (int e = 0; e < 4; ++e) rest[e] -= float(rounded[e]);
        }
      }
    }
    float acc[kTiles][4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto bias = load<2>(&constants[0][tile / 4 * 32 + quad * 8 + tile % 4 * 2]);
      acc[tile][0] = acc[tile][2] = bias[0], acc[tile][1] = acc[tile][3] = bias[1];
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel) {
        const uint2 b = reinterpret_cast<const uint2&>(fragments[channel][tile][lane]);
#pragma unroll
        for (const auto& term : pixels) mma<T>(acc[tile], term[channel], b.x, b.y);
      }
    }
    float scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = 0, squares = 0;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) sum += acc[i / 2][2 * half + i % 2];
      const float mean = lanes_sum<4>(sum) / kEmbed;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const float centred = acc[i / 2][2 * half + i % 2] -= mean;
        squares += centred * centred;
      }
      scales[half] = rsqrtf(lanes_sum<4>(squares) / kEmbed + epsilon);
    }
#pragma unroll
    for (int group = 0; group < kEmbed / 32; ++group) {
      const int column = group * 32 + quad * 8;
      const auto gain = load<8>(&constants[1][column]), offset = load<8>(&constants[2][column]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t token = first + half * 8 + lane / 4;
        Vec<float, 8> values;
#pragma unroll
        for (int e = 0; e < 8; ++e)
          values[e] = acc[4 * group + e / 2][2 * half + e % 2] * scales[half] * gain[e] + offset[e];
        const auto rounded = convert<T>(values);
        constexpr int kStore = kWidth == 1 ? 1 : 8;
#pragma unroll
        for (int e = 0; e < 8; e += kStore) {
          if (token < tokens) store_global(out + token * kEmbed + column + e, load<kStore>(&rounded[e]));
        }
      }
    }
  }
}

void launch(const Call& call) {
  const Tensor &x = call.x, &out = call.out;
  with_width<4>(aligned(16, x.data, out.data), [&](auto width) {
    const auto kernel = patch_embed_norm_kernel<width.value>;
    const int64_t groups = ceil_div(out.rows(), kThreads / 2);
    enqueue(kernel, {ceil_div(groups, ceil_div(groups, resident_blocks(kernel, kThreads, 0))), kThreads}, call.stream,
            x.as<In>(), call.weight.as<T>(), call.vectors.as<float>(), out.as<T>(), out.rows(), Div64(out.dim(1)),
            Div32(x.dim(3) / 4), call.attrs.epsilon);
  });
}
