// Window attention. Inputs: qkv, and the packed position bias. Tactic 1 keeps off the tensor cores.
#include "common/window_attention.cuh"

using Attention = WindowAttention<T, kWindow, kHeadDim, kMapOrder>;

int tactics(const Call&) { return Attention::kTensorCores; }

size_t workspace_size(const Call& call) { return kMapOrder ? call.inputs[0].dim(-1) * sizeof(T) : 0; }

void launch(const Call& call) {
  const Attrs& a = call.attrs;
  const Tensor& qkv = call.inputs[0];
  const int64_t padded_tokens = round_up(a.height, kWindow) * round_up(a.width, kWindow);
  const Windows windows(kMapOrder ? qkv.dim(0) : qkv.rows() / padded_tokens, a.height, a.width, kWindow, a.shift_size);
  const bool pads = kMapOrder && padded_tokens != qkv.dim(1);
  if (pads) check(cudaMemsetAsync(call.workspace, 0, workspace_size(call), call.stream));
  const Attention attention{qkv.as<T>(),
                            pads ? static_cast<T*>(call.workspace) : nullptr,
                            call.inputs[1].as<float>(),
                            call.outputs[0].as<T>(),
                            windows,
                            int(a.heads),
                            a.scale};
  attention.run(call.tactic != 1, call.stream);
}
