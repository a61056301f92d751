// Launches a generated `Formula` that reduces rows, with the teams of elementwise/row_team.cuh. Bound by memory: each
// reduction reads the row once, and all but the first find it in the cache.

// Rows are cut into parts only if they fill fewer than kFewBlocks blocks, and each part then keeps kLeastPart elements
// for its block. There are at most kMostBlocks blocks, of at most 32 rows.
constexpr int kFewBlocks = 512, kMostBlocks = 1024, kLeastPart = 8192;

template <int N>
__global__ void __launch_bounds__(kRowThreads)
    reduction_kernel(const __grid_constant__ Formula formula, const __grid_constant__ RowPlan plan) {
  __shared__ Partial shared[kRowThreads];
  RowTeam team(plan, shared);
  wait_for_inputs();
  formula.compute<N>(team.row < plan.rows ? team.row : 0, team);
}

// This is the same at every shape, as TensorRT sizes a workspace only at a profile's corners.
size_t workspace_size(const Call&) { return kReductions * kMostBlocks * 32 * sizeof(Partial); }

void launch(const Call& call) {
  const Formula formula = Formula::of(call);
  const Attrs& a = call.attrs;
  with_width<kWidth>(formula.vectorizes(), [&](auto width) {
    constexpr int N = decltype(width)::value;
    // A thread takes up to four elements or two vectors of a row, and more if the GPU stays full.
    const int64_t length = N > 1 ? 2 * a.length / N : a.length;
    const bool plenty = a.rows * length > 16 * kMostBlocks * kRowThreads;
    const Team team(a.neighbours, plenty ? length / (length > 16 ? 4 : 2) : length, kRowThreads);
    const int64_t blocks = ceil_div(a.rows, kRowThreads / team.sharers), elements = a.length * team.across;
    const bool cut = blocks > 0 && blocks < kFewBlocks && elements >= 4 * kLeastPart;
    const int parts = cut ? std::min(kMostBlocks / blocks, elements / kLeastPart) : 1;
    for (int phase = cut ? 0 : kReductions; phase <= kReductions; ++phase) {
      const RowPlan plan{Index(a.rows),
                         team.across,
                         team.sharers,
                         Div32(parts),
                         phase,
                         phase == kReductions,
                         static_cast<Partial*>(call.workspace)};
      enqueue(reduction_kernel<N>, {blocks * parts, kRowThreads}, call.stream, formula, plan);
    }
  });
}
