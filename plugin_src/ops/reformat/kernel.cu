// Converts between LINEAR, [..., C, H, W], and HWC8, [..., H, W, C padded with zeros to a multiple of 8]. It is a tiled
// transpose, so it is bound by memory.
#include "layout/transpose.cuh"

void launch(const Call& call) {
  const Tensor &x = call.x, &out = call.out;
  const int64_t images = x.count(0, x.rank - 3), pixels = x.count(x.rank - 2);
  const int64_t channels = x.dim(-3), padded = round_up(channels, 8);
  // On the way back, the padding is read but not written.
  const auto t = out.format == Format::HWC8 ? Transposition::stack(images, channels, pixels, pixels, padded)
                                            : Transposition::stack(images, pixels, padded, channels, pixels);
  transpose(x.as<uint16_t>(), out.as<uint16_t>(), t, call.stream);
}
