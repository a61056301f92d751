// conv2d and deformable_conv, NCHW in and out. Inputs: x, offset, mask, filter, bias.
// With kTensorCores, the filter is packed for tensor cores, and the workspace holds the input as NHWC.
#include "common/transpose.cuh"
#include "plain.cuh"
#include "tensor_cores.cuh"

size_t workspace_size(const Call& call) {
  const Tensor& x = call.inputs[0];
  return kTensorCores ? x.dim(0) * (x.count(2) + 1) * round_up(x.dim(1), 8) * sizeof(T) : 0;
}

int tactics(const Call&) { return kTensorCores ? Tiles::tactics() : 0; }

template <class Choice = Tiles>
void run(const Call& call) {
  const Attrs& a = call.attrs;
  const Tensor *in = call.inputs, &x = in[0], &out = call.outputs[0];
  const int channels = x.dim(1), taps = a.kernel[0] * a.kernel[1];
  const int64_t images_in_a_tile = std::min<int64_t>(x.dim(0), 2 + 128 / out.count(2));
  require(std::max(x.count(2), out.count(2)) < 1 << 30 &&
              images_in_a_tile * (x.count(2) + 1) * ceil_div(channels, 8) < UINT32_MAX,
          "an image has more than 2^30 pixels or 2^34 values");
  const Geometry g{in[1].as<T>(),
                   in[2].as<T>(),
                   in[4].as<T>(),
                   out.as<T>(),
                   channels,
                   int(x.dim(2)),
                   int(x.dim(3)),
                   int(out.dim(1)),
                   int(a.groups),
                   int(a.deformable_groups),
                   int(a.strides[0]),
                   int(a.strides[1]),
                   int(a.paddings[0]),
                   int(a.paddings[1]),
                   int(a.dilations[0]),
                   int(a.dilations[1]),
                   out.dim(0) * out.count(2),
                   out.count(2),
                   out.dim(3),
                   taps,
                   a.kernel[1]};
  if constexpr (kTensorCores) {
    const int padded = round_up(channels, 8), segment = a.segment_channels, chunks = taps * segment / 8;
    const Depth d{padded,
                  segment,
                  padded / g.groups / segment,
                  chunks,
                  ceil_div(chunks, 8),
                  a.block_channels / 8,
                  ceil_div(g.out_channels / g.groups, 32 * kWarpsDown),
                  g.groups};
    transpose(x.as<uint16_t>(), static_cast<uint16_t*>(call.workspace),
              Transposition::stack(x.dim(0), channels, x.count(2), x.count(2) + 1, padded), call.stream);
    Choice::run(g, d, static_cast<const T*>(call.workspace), in[3].as<uint4>(), call.tactic - 1, call.stream);
  } else {
    run_plain(g, x.as<T>(), in[3].as<T>(), call.stream);
  }
}

void launch(const Call& call) { run(call); }
