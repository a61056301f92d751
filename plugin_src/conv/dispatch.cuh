// Runs a convolution. With kTensorCores, the filter is packed for conv/sm80.cuh, which reads NHWC: the input itself if
// kReadsLast, and otherwise a copy in the workspace. It writes NHWC if kWritesLast. Without tensor cores, conv/simt.cuh
// runs, with NCHW in and out. The attributes are those of `Convolution` in ops/conv.py.
#pragma once

#include "common/tactics.cuh"
#include "conv/images.cuh"
#include "conv/simt.cuh"
#include "conv/sm80.cuh"
#include "layout/transpose.cuh"

inline Images input_images(const Call& call) {
  return kReadsLast ? Images::of_channels_last(call.x) : Images::of(call.x);
}

// Returns how many elements of workspace `convolve` needs.
inline size_t channels_last_count(const Images& in) {
  return kTensorCores ? in.batch * (in.area() + 1) * round_up(in.channels, 8) : 0;
}

auto tactics(const Call&) { return Tiles::tactics(); }

// Convolves call.x. `g` comes with only its pointers set. The padding after each axis follows from the size of `out`.
inline void convolve(const Call& call, Geometry g, const Images& out, const void* filter, T* workspace) {
  const Attrs& a = call.attrs;
  const Images in = input_images(call);
  const int channels = in.channels, taps = a.kernel_height * a.kernel_width;
  const int64_t images_in_a_tile = std::min<int64_t>(in.batch, 2 + 128 / out.area());
  require(std::max(in.area(), out.area()) < 1 << 30 &&
              images_in_a_tile * (in.area() + 1) * ceil_div(channels, 8) < UINT32_MAX,
          "an image has more than 2^30 pixels or 2^34 values");
  g.channels = channels, g.height = in.height, g.width = in.width, g.out_channels = out.channels;
  g.groups = a.groups, g.deformable_groups = a.deformable_groups, g.taps = taps, g.kernel_width = a.kernel_width;
  g.stride_y = a.strides[0], g.padding_y = a.padding_y, g.dilation_y = a.dilations[0];
  g.stride_x = a.strides[1], g.padding_x = a.padding_x, g.dilation_x = a.dilations[1];
  g.pixels = out.batch * out.area(), g.plane = out.area(), g.out_width = out.width;
  if constexpr (kTensorCores) {
    const int padded = round_up(channels, 8), segment = a.segment_channels, chunks = taps * segment / 8;
    KLayout d{padded, segment, padded / g.groups / segment, chunks, ceil_div(chunks, 8), a.block_channels / 8};
    d.slices = ceil_div(g.out_channels / g.groups, 32 * kWarpsDown), d.groups = g.groups;
    const T* x = kReadsLast && aligned(16, call.x.data) ? call.x.as<T>() : workspace;
    if constexpr (!kReadsLast) {
      transpose(call.x.as<uint16_t>(), reinterpret_cast<uint16_t*>(workspace),
                Transposition::stack(in.batch, channels, in.area(), in.area() + 1, padded), call.stream);
    } else if (x == workspace) {
      check(cudaMemcpyAsync(workspace, call.x.data, call.x.bytes(), cudaMemcpyDeviceToDevice, call.stream));
    }
    Tiles::run(g, d, x, static_cast<const uint4*>(filter), selected_tactic(call), call.stream);
  } else {
    run_simt(g, call.x.as<T>(), static_cast<const T*>(filter), call.stream);
  }
}
