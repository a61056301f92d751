// The host code that the plugins for the two halves of a transformer block share. Each computes residual +
// second(...(first(LayerNorm(x)))), in one fused launch or unfused, op by op. There is a norm only if kNormalizes, and
// a residual only if kResidual. With kAddsInput the residual is x. With kMoments, a second result holds the moments of
// the first one's rows.
//
// A linear layer has scales only in 8 bits. `call.panels` and `call.vectors` are there only if kFused, and are laid out
// as sm90_fused.cuh describes.
#pragma once

#include "gemm/dispatch.cuh"
#if PIPELINE_HOPPER
#include "transformer/sm90_fused.cuh"
#endif

struct HalfBlockTactic {
  enum Fusion { kIfFaster, kNever, kAlways };

  const char* label = "";
  Fusion fusion = kIfFaster;
  GemmTactic first, second;  // of the two GEMMs, when they are not fused

  std::string name() const { return label + (first.tile >= 0 ? first.name() : second.tile >= 0 ? second.name() : ""); }
};

// Returns the tactics of a half block with these two GEMMs. The last ones each fix a tile for one of the GEMMs.
template <class First, class Second>
std::vector<HalfBlockTactic> half_block_tactics(const First& first, const Second& second) {
  using Tactic = HalfBlockTactic;
  std::vector<Tactic> all{{"cublaslt", Tactic::kNever, kCublasLt, kCublasLt}};
  if (!uses_sm90(first) && !uses_sm90(second)) return all;
  all.push_back({"unfused", Tactic::kNever});
  all.push_back({kFused ? "fused" : "fused_unavailable", Tactic::kAlways});  // which then runs unfused
  for (const GemmTactic& tile : tile_tactics(first)) all.push_back({"first_", Tactic::kNever, tile, {}});
  for (const GemmTactic& tile : tile_tactics(second)) all.push_back({"second_", Tactic::kNever, {}, tile});
  return all;
}

template <class E>
struct HalfBlock {
  static constexpr bool kScaled = sizeof(E) == 1;
  static constexpr int kFirstFeatures = kNormalizes ? kNormalizedIn : 0,
                       kSecondFeatures = (kResidual ? kWithResidual : 0) | (kMoments ? kWritesMoments : 0);
  struct Linear {
    const Tensor &weight, &bias, &scales;
  };

  const Call& call;
  HalfBlockTactic tactic;
  const T* x = call.x.as<T>();
  const T* residual = kAddsInput ? x : call.residual.as<T>();
  T* out = call.out.as<T>();
  Moments* moments = kMoments ? call.outputs[1].as<Moments>() : nullptr;
  int64_t rows = call.x.rows();
  Linear first_layer{call.first_weight, call.first_bias, call.first_scales};
  Linear second_layer{call.second_weight, call.second_bias, call.second_scales};
  Workspace workspace{call.workspace};
  T* spare_residual = workspace.take<T>(kResidual && !kAddsInput ? rows * kChannels : 0);
  bool runs_fused;

  // In the fused kernel a warpgroup works through all the weights alone, so it pays only once there are `enough` items.
  HalfBlock(const Call& call, HalfBlockTactic tactic, bool enough)
      : call(call),
        tactic(tactic),
        runs_fused(PIPELINE_HOPPER && kFused && compute_major() == 9 &&
                   (tactic.fusion == tactic.kAlways || (tactic.fusion == tactic.kIfFaster && enough))) {}

  template <int kFeatures, class Out>
  GemmProblem<E, Out, kFeatures, T> problem(const Linear& layer, const E* from, const float* scales, Out* to, int64_t n,
                                            int64_t k, const Out* residual = nullptr) const {
    GemmProblem<E, Out, kFeatures, T> p{
        from,   layer.weight.template as<E>(),    to, rows, n, k, layer.bias.template as<T>(), residual, true,
        scales, layer.scales.template as<float>()};
    p.out_moments = moments;
    return p;
  }

  // Runs a GEMM on the rows of `source`.
  template <class P, class Source>
  void multiply(const Source& source, P p, const GemmTactic& how, void* scratch) const {
    if constexpr (std::is_pointer_v<Source> && !kScaled) p.a = source;
    prepare_and_gemm(source, p.k, p, how, call.created<Blas>(), scratch, call.stream);
  }

  // Returns the source of the first GEMM's rows.
  auto input() const {
    if constexpr (kNormalizes && sizeof(E)) {
      return LayerNorm<T, kChannels>{x, call.norm_weight.as<T>(), call.norm_bias.as<T>(), rows, call.attrs.epsilon};
    } else {
      return x;
    }
  }

  // Calls `body(x, residual, out)` with pointers that are aligned, going through `spare` if the real ones are not.
  template <class Body>
  void with_aligned(T* spare, Body body) const {
    if (aligned(16, x, residual, out)) return body(x, residual, out);
    const auto copy = [&](T* to, const T* from) {
      return check(cudaMemcpyAsync(to, from, call.x.bytes(), cudaMemcpyDeviceToDevice, call.stream)), to;
    };
    copy(spare, x);
    body(spare, kAddsInput ? spare : kResidual ? copy(spare_residual, residual) : nullptr, spare);
    copy(out, spare);
  }

  template <class Half, class... Extra>
  void run_fused(T* spare, int64_t items, const Extra&... extra) const {
#if PIPELINE_HOPPER
    require(items < INT32_MAX / 2, "too many rows");
    with_aligned(spare, [&](const T* from, const T* added, T* to) {
      fused::launch(
          Half{{from, added, to, call.panels.as<uint8_t>(), call.vectors.as<float>(), call.attrs.epsilon, int(items)},
               extra...},
          call.stream);
    });
#endif
  }
};
