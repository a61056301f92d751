// Multi-head attention on projections as linear layers leave them. q, k and v may be one tensor, at channel offsets.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention/flash.cuh"
#include "common/tactics.cuh"
#if PIPELINE_HOPPER
#include "attention/sm90_flash.cuh"
#endif

using Problem = AttentionProblem<T, kHeadDim, kValueDim, ScoreTerm<Mask, kMaskPerQuery, kMaskPerKey>,
                                 ScoreTerm<Bias, kBiasPerQuery, kBiasPerKey>, kCosine>;

// Two strips of queries in a warp halve the reads of shared memory, where the registers hold them.
constexpr int kMostStrips = sizeof(T) == 2 && kHeadDim <= 64 && kValueDim <= 64 ? 2 : 1;

using Tile = AttentionTile<Problem>;

std::vector<Tile> tactics(const Call&) {
  std::vector<Tile> all{{64, 0, flash_attention<1>}};
  if (kMostStrips > 1) all.push_back({128, 0, flash_attention<kMostStrips>});
#if PIPELINE_HOPPER
  if (on_hopper()) sm90_attention::add_tiles(all);
#endif
  return all;
}

void launch(const Call& call) {
  const auto& attrs = call.attrs;
  const int token_axis = attrs.batch_first ? 1 : 0;
  const int64_t batch = call.q.dim(1 - token_axis), queries = call.q.dim(token_axis), keys = call.k.dim(token_axis);
  require(std::max({batch, queries, keys}) < 1 << 30, "the batch or a sequence has 2^30 entries or more");
  const auto heads_of = [&](auto* data, const Tensor& tensor, int depth) {
    const int64_t strides[] = {tensor.count(1), tensor.dim(2)};
    return Heads<std::remove_pointer_t<decltype(data)>>{data, strides[1 - token_axis], strides[token_axis], depth};
  };
  const Problem problem{heads_of(call.q.as<const T>(), call.q, kHeadDim),
                        heads_of(call.k.as<const T>() + attrs.k_offset, call.k, kHeadDim),
                        heads_of(call.v.as<const T>() + attrs.v_offset, call.v, kValueDim),
                        heads_of(call.out.as<T>(), call.out, kValueDim),
                        {call.mask, attrs.masked_score},
                        {call.bias, 0},
                        call.scales.as<const float>(),
                        int(batch),
                        int(attrs.heads),
                        int(queries),
                        int(keys),
                        int(attrs.group),
                        attrs.causal,
                        attrs.zero_masked_rows};

  const Tile tile = selected_tactic(call);
#if PIPELINE_HOPPER
  if (on_hopper() && (tile.keys || !tile.launch) && sm90_attention::launch(problem, tile, call.stream)) return;
#endif
  // The larger tile is for grids that fill the GPU twice over, and whose last tile is not mostly padding.
  const bool large = batch * attrs.heads * ceil_div(queries, 128) >= 4 * sm_count() &&
                     8 * round_up(queries, 128) <= 9 * round_up(queries, 64);
  if (tile.launch ? tile.queries == 128 : large) return flash_attention<kMostStrips>(problem, call.stream);
  flash_attention<1>(problem, call.stream);
}
