// ONNX's ConvTranspose with one or two spatial axes, NCHW in and out.
//
// With stride s, the output positions that are equal modulo s form a phase, and each phase is an ordinary convolution
// of x with every s-th tap of the filter. So one convolution with s_y * s_x times the output channels computes all
// phases into the workspace, and no zeros are inserted into x. A second kernel, bound by memory bandwidth, interleaves
// the phases, crops the padding and adds the bias.
//
// With kTensorCores the filter was split into phases at build time. Otherwise it may be data, and is split here.
#include "conv/dispatch.cuh"

// Describes one spatial axis of the filter, as `Phases` in ops/onnx/convolutions.py does.
struct FilterAxis {
  Div64 phases, taps;
  int64_t spacing, dilation, size;

  // Returns the tap of the original filter that a phase has at this tap, or -1 if it has none.
  __device__ int64_t source(int64_t phase, int64_t tap) const {
    const int64_t reach = (int64_t(taps.value) - 1 - tap) * spacing * int64_t(phases.value) + phase;
    return reach % dilation == 0 && reach / dilation < size ? reach / dilation : -1;
  }
};

// Turns the filter [C, O / groups, height, width] into [O, phase y, phase x, C / groups, tap y, tap x].
__global__ void split_filter(const T* filter, T* split, int64_t count, FilterAxis y, FilterAxis x, Div64 depth,
                             Div64 group_outputs) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  wait_for_inputs();
  if (i >= count) return;
  uint64_t rest = i;
  const auto peel = [&](const Div64& size) {
    const auto parts = size.divide(rest);
    rest = parts.quotient;
    return int64_t(parts.remainder);
  };
  const int64_t tap_x = peel(x.taps), tap_y = peel(y.taps), channel = peel(depth);
  const int64_t phase_x = peel(x.phases), phase_y = peel(y.phases), output = peel(group_outputs);
  const int64_t row = y.source(phase_y, tap_y), column = x.source(phase_x, tap_x);
  const int64_t plane = (rest * depth.value + channel) * group_outputs.value + output;
  split[i] = row < 0 || column < 0 ? T(0.f) : filter[(plane * y.size + row) * x.size + column];
}

// Describes one spatial axis of the result. Position p is phase (p + crop) % phases of cell (p + crop) / phases.
struct ResultAxis {
  Div32 phases;
  uint32_t crop, cells;
};

// Reads [N, O, phase y, phase x, cell y, cell x], and writes [N, O, height, width]. A thread writes kWidth of a row.
template <int kWidth>
__global__ void interleave(const T* phases, const T* bias, T* out, int64_t count, ResultAxis y, ResultAxis x,
                           Div64 channels, Div64 area, Div32 width) {
  const int64_t i = (blockIdx.x * int64_t(blockDim.x) + threadIdx.x) * kWidth;
  wait_for_inputs();
  if (i >= count) return;
  const auto [plane, position] = area.divide(i);
  const auto [row, column] = width.divide(position);
  const auto [cell_y, phase_y] = y.phases.divide(row + y.crop);
  const T* line = phases + ((plane * y.phases.value + phase_y) * x.phases.value * y.cells + cell_y) * x.cells;
  const float shift = bias ? float(bias[channels.divide(plane).remainder]) : 0.f;
  Vec<float, kWidth> values;
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    const auto [cell_x, phase_x] = x.phases.divide(column + e + x.crop);
    values[e] = float(line[uint64_t(phase_x) * (y.cells * x.cells) + cell_x]) + shift;
  }
  store_global(out + i, convert<T>(values));
}

struct Plan {
  Images in, out, cells;
  int64_t filter_count;
  Workspace workspace;
  T *channels_last, *phases, *filter;

  explicit Plan(const Call& call) : in(Images::of(call.x)), out(Images::of(call.out)), workspace(call.workspace) {
    const Attrs& a = call.attrs;
    cells = {out.batch, out.channels * a.phases[0] * a.phases[1], ceil_div(out.height + a.crop_y, a.phases[0]),
             ceil_div(out.width + a.crop_x, a.phases[1])};
    filter_count = kTensorCores ? 0 : cells.channels * (in.channels / a.groups) * a.kernel_height * a.kernel_width;
    channels_last = workspace.take<T>(channels_last_count(in));
    phases = workspace.take<T>(cells.count());
    filter = workspace.take<T>(filter_count);
  }
};

size_t workspace_size(const Call& call) { return Plan(call).workspace.used; }

void launch(const Call& call) {
  const Attrs& a = call.attrs;
  const Plan plan(call);
  const Images& out = plan.out;
  if (out.count() == 0) return;
  require(out.area() < 1 << 30, "an image has more than 2^30 pixels");
  if constexpr (!kTensorCores) {
    const Images filter = Images::of(call.filter);
    enqueue(split_filter, {ceil_div(plan.filter_count, 256), 256}, call.stream, call.filter.as<T>(), plan.filter,
            plan.filter_count,
            FilterAxis{a.phases[0], a.kernel_height, a.dilations[0], a.filter_dilations[0], filter.height},
            FilterAxis{a.phases[1], a.kernel_width, a.dilations[1], a.filter_dilations[1], filter.width},
            Div64(plan.in.channels / a.groups), Div64(filter.channels));
  }
  convolve(call, Geometry{nullptr, nullptr, nullptr, plan.phases}, plan.cells,
           kTensorCores ? call.filter.data : plan.filter, plan.channels_last);
  with_width<16 / sizeof(T)>(aligned(16, call.out.data, out.width * sizeof(T)), [&](auto width) {
    enqueue(interleave<width.value>, {ceil_div(out.count(), 256 * width.value), 256}, call.stream, plan.phases,
            call.bias.as<T>(), call.out.as<T>(), out.count(),
            ResultAxis{a.phases[0], uint32_t(a.crop_y), uint32_t(plan.cells.height)},
            ResultAxis{a.phases[1], uint32_t(a.crop_x), uint32_t(plan.cells.width)}, Div64(out.channels),
            Div64(out.area()), Div32(out.width));
  });
}
