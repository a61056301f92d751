// Window attention from qkv and a packed position bias, with the kernels in attention/sm80.cuh.
#include "attention/sm80.cuh"
#include "common/tactics.cuh"

using Attention = WindowAttention<T, kWindow, kHeadDim, kMapOrder, kCosine>;

auto tactics(const Call&) { return std::vector<Alternative>(Attention::kTensorCores ? 1 : 0, {"simt"}); }

size_t workspace_size(const Call& call) { return kMapOrder ? call.qkv.dim(-1) * sizeof(T) : 0; }

void launch(const Call& call) {
  const Attrs& a = call.attrs;
  const Tensor &qkv = call.qkv, &bias = call.position_bias, &out = call.out;
  const int64_t padded_tokens = round_up(a.height, kWindow) * round_up(a.width, kWindow);
  const Windows windows(kMapOrder ? qkv.dim(0) : qkv.rows() / padded_tokens, a.height, a.width, kWindow, a.shift_size);
  const bool pads = kMapOrder && padded_tokens != qkv.dim(1);
  if (pads) check(cudaMemsetAsync(call.workspace, 0, workspace_size(call), call.stream));
  const T* padding = pads ? static_cast<T*>(call.workspace) : nullptr;
  const Attention attention{qkv.as<T>(), padding, bias.as<float>(), out.as<T>(), windows, int(a.heads), a.scale};
  attention.run(bool(selected_tactic(call)), call.stream);
}
