// Multi-scale deformable attention: out[b, q, h] = the sum over all levels' points of weight * bilinear(value,
// location).
//
// value is [B, pixels, heads, D], locations are [B, queries, heads, points, 2] and weights [B, queries, heads, points].
// A thread sums 16 bytes of one head's channels, so that neighbouring threads read a pixel together. Those scattered
// reads, mostly from L2, bound its speed.
#include <cstring>

#include "common/device.cuh"

struct Levels {
  struct {
    int height, width, points;
  } at[kLevels];
  int pixels = 0, points = 0;

  explicit Levels(const Attrs& attrs) {
    int64_t sizes[kLevels][3];  // the attributes are each level's height, width and number of points
    static_assert(sizeof sizes == sizeof attrs);
    std::memcpy(sizes, &attrs, sizeof sizes);
    for (int level = 0; level < kLevels; ++level) {
      at[level] = {int(sizes[level][0]), int(sizes[level][1]), int(sizes[level][2])};
      pixels += at[level].height * at[level].width, points += at[level].points;
    }
  }
};

template <int kWidth>
__global__ void __launch_bounds__(256)
    deformable_attention_kernel(const T* value, const float* locations, const T* weights, T* out,
                                const __grid_constant__ Levels levels, int64_t count, Div64 pieces, Div64 heads,
                                Div64 queries) {
  const int64_t index = blockIdx.x * int64_t(256) + threadIdx.x;
  wait_for_inputs();
  if (index >= count) return;
  const auto [row, piece] = pieces.divide(index);
  const auto [query, head] = heads.divide(row);
  const int64_t pitch = heads.value * pieces.value * kWidth;
  const T* map = value + queries.quotient(query) * levels.pixels * pitch + (head * pieces.value + piece) * kWidth;
  int64_t point = row * levels.points;
  Vec<float, kWidth> acc = {};
  for (const auto& level : levels.at) {
#pragma unroll 2
    for (int n = 0; n < level.points; ++n, ++point) {
      // The clamps also take NaN and infinity to a place whose corners are all outside the map.
      const float x = fminf(fmaxf(fmaf(locations[2 * point], level.width, -0.5f), -2.f), level.width);
      const float y = fminf(fmaxf(fmaf(locations[2 * point + 1], level.height, -0.5f), -2.f), level.height);
      const float left = floorf(x), top = floorf(y), weight = float(weights[point]);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int down = corner / 2, across = corner % 2, at_y = int(top) + down, at_x = int(left) + across;
        Vec<T, kWidth> pixel = {};
        if (at_y >= 0 && at_y < level.height && at_x >= 0 && at_x < level.width) {
          pixel = load<kWidth>(map + (at_y * level.width + at_x) * pitch);
        }
        const float share = weight * (down ? y - top : 1 - (y - top)) * (across ? x - left : 1 - (x - left));
#pragma unroll
        for (int e = 0; e < kWidth; ++e) acc[e] = fmaf(share, float(pixel[e]), acc[e]);
      }
    }
    map += level.height * level.width * pitch;
  }
  store_global(out + index * kWidth, convert<T>(acc));
}

void launch(const Call& call) {
  if (call.out.count() == 0) return;
  require(call.value.dim(1) <= INT32_MAX, "the levels have 2^31 pixels or more");
  const int64_t depth = call.value.dim(3);
  with_width<16 / sizeof(T)>(aligned(16, call.value.data, call.out.data, depth * sizeof(T)), [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    const int64_t count = call.out.count() / kWidth;
    enqueue(deformable_attention_kernel<kWidth>, {ceil_div(count, 256), 256}, call.stream, call.value.as<const T>(),
            call.locations.as<const float>(), call.weights.as<const T>(), call.out.as<T>(), Levels(call.attrs), count,
            Div64(depth / kWidth), Div64(call.value.dim(2)), Div64(call.out.dim(1)));
  });
}
