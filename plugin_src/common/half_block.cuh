// What the plugins for the two halves of a transformer block share. Each computes x + second(...(first(LayerNorm(x)))).
//
// Inputs: x; the norm's weight and bias; for each linear layer its weight, bias and, in 8 bits, scales; then, if
// kOnChip, the panels and vectors of on_chip.cuh.
// Tactic 1 launches op by op with cuBLASLt, 2 op by op with the Hopper product, and 3 is the one on-chip kernel.
// Those after it are like 2, with a fixed tile for the first product and then for the second.
#pragma once

#include "common/gemm.cuh"
#if PIPELINE_HOPPER
#include "common/on_chip.cuh"
#endif

template <class E>
struct HalfBlock {
  static constexpr bool kScaled = sizeof(E) == 1;
  const Call& call;
  const Tensor* in;
  const T* x;
  T* out;
  int64_t rows;
  Workspace workspace;
  int tactic;  // of a product whose tile is not fixed
  bool whole;  // whether the on-chip kernel runs

  // On chip a warpgroup works through all the weights alone, so it pays only once there are `enough` items.
  HalfBlock(const Call& call, bool enough)
      : call(call),
        in(call.inputs),
        x(in[0].as<T>()),
        out(call.outputs[0].as<T>()),
        rows(in[0].rows()),
        workspace(call.workspace),
        tactic(call.tactic == 1),
        whole(PIPELINE_HOPPER && kOnChip && compute_major() == 9 &&
              (call.tactic == 3 || (call.tactic == 0 && enough))) {}

  template <int kFeatures, class Out>
  Product<E, Out, kFeatures, T> layer(int index, const E* from, const float* scales, Out* to, int64_t n, int64_t k,
                                      const Out* residual = nullptr) const {
    const Tensor* operands = in + 3 + 3 * index;
    return {from,   operands[0].as<E>(),    to, rows, n, k, operands[1].as<T>(), residual, true,
            scales, operands[2].as<float>()};
  }

  // The tactic of the product that has those from `first` on.
  template <class P>
  int tactic_of(const P& p, int first) const {
    const int tile = call.tactic - first;
    return tile >= 0 && tile < hopper_tiles(p) ? 2 + tile : tactic;
  }
  // Runs that product on the rows of `source`, and returns where the next one's tactics start.
  template <class P, class Source>
  int multiply(const Source& source, const P& p, int first, void* scratch) const {
    prepare_and_gemm(source, p.k, p, tactic_of(p, first), call.created<Blas>(), scratch, call.stream);
    return first + hopper_tiles(p);
  }

  LayerNorm<T, kChannels> norm() const { return {x, in[1].as<T>(), in[2].as<T>(), rows, call.attrs.epsilon}; }

  // Calls `body(x, out)` with pointers that are aligned, going through `spare` if the real ones are not.
  template <class Body>
  void with_aligned(T* spare, Body body) const {
    if (aligned(16, x, out)) return body(x, out);
    check(cudaMemcpyAsync(spare, x, in[0].bytes(), cudaMemcpyDeviceToDevice, call.stream));
    body(spare, spare);
    check(cudaMemcpyAsync(out, spare, in[0].bytes(), cudaMemcpyDeviceToDevice, call.stream));
  }

  template <class Half, class... Extra>
  void run_on_chip(T* spare, int64_t items, const Extra&... extra) const {
#if PIPELINE_HOPPER
    require(items < INT32_MAX / 2, "too many rows");
    with_aligned(spare, [&](const T* from, T* to) {
      on_chip::launch(
          Half{{from, to, in[9].as<uint8_t>(), in[10].as<float>(), call.attrs.epsilon, int(items)}, extra...},
          call.stream);
    });
#endif
  }
};

std::shared_ptr<void> create() { return std::make_shared<Blas>(); }
