#include "attention/plans/short_plan.hpp"

#include "attention/capabilities.hpp"
#include "attention/dropout.hpp"
#include "attention/packed/tile_map.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

constexpr int kScoreBytes = 2 * kShortTile * kShortTile * 2;  // a tile's P and dS
constexpr int kBiasSumBytes = kShortTile * kShortTile * sizeof(float);

size_t kernel_for(const AttentionProblem& problem) {
  size_t index = 0;
  while (index + 1 < kShortKernels.size() &&
         kShortKernels[index].features < problem.most_features())
    ++index;
  return index;
}

bool is_packed(const AttentionProblem& problem) {
  return problem.query_layout == QueryLayout::packed;
}

int64_t longest_queries(const AttentionProblem& problem) {
  return is_packed(problem) ? problem.longest_queries : problem.queries;
}

int64_t longest_keys(const AttentionProblem& problem) {
  return is_packed(problem) ? problem.longest_keys : problem.keys;
}

int tiles_of(int64_t tokens) {
  return static_cast<int>(ceil_div<int64_t>(larger<int64_t>(tokens, 1), kShortTile));
}

class Planner {
 public:
  Planner(const AttentionProblem& problem, const GpuInfo& gpu, int64_t sequences)
      : problem_(problem),
        gpu_(gpu),
        sequences_(sequences),
        kernel_(kShortKernels[kernel_for(problem)]),
        head_rows_(round_up<int64_t>(larger<int64_t>(longest_queries(problem), 1), kShortSlab)),
        query_tiles_(tiles_of(longest_queries(problem))),
        // A matrix of 32 features takes half of each row of a whole panel.
        matrix_bytes_(kShortTile * 2 * larger(kernel_.features, 64)),
        pair_bytes_(kShortTile * 4 * kernel_.features) {
    plan_.kernel = static_cast<int>(kernel_for(problem));
    plan_.tier = tier();
    plan_.key_tiles = tiles_of(longest_keys(problem));
    plan_.runs = static_cast<int>(sequences);
    plan_.run_sequences = 1;
    plan_.shared.queries = plan_.key_tiles * pair_bytes_;
  }

  ShortPlan forward() {
    // Where the keys leave room for only a few blocks, each needs several warpgroups.
    const int most = kernel_.forward_groups[plan_.key_tiles - 1];
    const int blocks = larger(blocks_with(plan_.shared.queries + pair_bytes_), 1);
    const int groups = blocks >= 3 ? 1 : 2;
    // Many rounds of blocks make for an even end, but each block loads the keys again.
    const int64_t resident = int64_t{gpu_.multiprocessors} * smaller(blocks, most / groups);
    const int64_t least = smaller<int64_t>(2 * plan_.key_tiles, ceil_div(all_tiles(), resident));
    const int tiles = share_tiles(larger(least, all_tiles() / (4 * resident)));
    plan_.groups = smaller(groups, tiles);
    plan_.shared.query_bytes = tiles > plan_.groups ? pair_bytes_ : matrix_bytes_;
    finish(plan_.shared.queries + plan_.groups * plan_.shared.query_bytes);
    return plan_;
  }

  ShortPlan backward() {
    plan_.groups = plan_.key_tiles;
    // Splitting a head's queries means adding up parts of dK and dV, so it is only to fill the
    // card.
    constexpr int64_t kLeastTiles = 4;
    const auto resident = [&](int tiles) {
      lay_out_backward(tiles);
      return int64_t{gpu_.multiprocessors} *
             clamped(kernel_.backward_groups / plan_.groups, 1, blocks_with(plan_.shared.bytes));
    };
    const int64_t blocks =
        resident(share_tiles(larger(kLeastTiles, ceil_div(all_tiles(), resident(2)))));
    if (shares_bias_gradient()) {
      const int64_t runs = larger<int64_t>(blocks / (int64_t{plan_.head_groups} * plan_.splits), 1);
      plan_.run_sequences = static_cast<int>(ceil_div(sequences_, runs));
      plan_.runs = static_cast<int>(ceil_div<int64_t>(sequences_, plan_.run_sequences));
    }
    return plan_;
  }

  bool shares_bias_gradient() const {
    const Layout& gradient = problem_.layouts.grad_bias;
    return gradient.present() && ((sequences_ > 1 && gradient.batch[0] == 0) ||
                                  (problem_.query_heads > 1 && gradient.head == 0));
  }

  int64_t bias_sum_tiles() const {
    return plan_.runs * problem_.query_heads * query_tiles_ * plan_.key_tiles;
  }

 private:
  ShortTier tier() const {
    const AttentionLayouts& layouts = problem_.layouts;
    const bool forward = problem_.pass == Pass::forward;
    if (problem_.softcap > 0 || layouts.alibi_slopes.present() ||
        (forward && (layouts.bias.present() || !scale_folds(problem_.scale))) ||
        (layouts.grad_bias.present() && !shares_bias_gradient())) {
      return ShortTier::general;
    }
    if (layouts.bias.present()) return ShortTier::biased;
    const bool masked = layouts.mask.present() || layouts.key_ranges.present() ||
                        (forward && layouts.sinks.present());
    return masked || problem_.dropout_p > 0 ? ShortTier::masked : ShortTier::plain;
  }

  // The queries of heads that share their keys share tiles too.
  int64_t tiles_in(int64_t heads) const {
    return ceil_div<int64_t>(heads * head_rows_, kShortTile);
  }

  int64_t all_tiles() const {
    const int64_t heads = problem_.group_heads();
    return sequences_ * (problem_.query_heads / heads) * tiles_in(heads);
  }

  // The card keeps 1 KB for each block.
  static int blocks_with(int bytes) {
    return (hopper_tiles::kHopperSharedBytes + 1024) / (bytes + 1024);
  }

  // Gives each block about so many tiles of queries, or all that see its keys. Returns how many.
  int share_tiles(int64_t wanted) {
    int64_t heads = clamped<int64_t>(wanted * kShortTile / head_rows_, 1, problem_.group_heads());
    while (problem_.group_heads() % heads != 0) --heads;
    plan_.head_groups = static_cast<int>(problem_.query_heads / heads);
    const auto splits = static_cast<int>(larger<int64_t>(query_tiles_ / wanted, 1));
    plan_.split_tiles = ceil_div(query_tiles_, splits);
    plan_.splits = ceil_div(query_tiles_, plan_.split_tiles);
    return static_cast<int>(
        smaller<int64_t>(splits > 1 ? plan_.split_tiles : tiles_in(heads), 1 << 20));
  }

  void lay_out_backward(int tiles) {
    ShortSharedLayout& shared = plan_.shared;
    shared.scores = shared.queries + smaller(tiles, 2) * pair_bytes_;
    const int end = shared.scores + plan_.groups * kScoreBytes;
    shared.outputs = end;
    shared.rows = tiles == 1 ? end : end + matrix_bytes_;
    finish(shared.rows + static_cast<int>(sizeof(ShortQueryRows)));
  }

  void finish(int end) {
    const int keys = problem_.dropout_p > 0 ? plan_.key_tiles * kShortTile : 0;
    plan_.shared.dropout_keys = end;
    plan_.shared.bytes = end + keys * static_cast<int>(sizeof(DropoutKey));
  }

  const AttentionProblem& problem_;
  const GpuInfo& gpu_;
  int64_t sequences_;
  const ShortKernel& kernel_;
  int64_t head_rows_;
  int query_tiles_;
  int matrix_bytes_;
  int pair_bytes_;
  ShortPlan plan_;
};

}  // namespace

bool has_short_rows(const AttentionProblem& problem) {
  const ShortKernel& kernel = kShortKernels[kernel_for(problem)];
  const int tiles = tiles_of(longest_keys(problem));
  if (problem.pass == Pass::backward) return tiles <= kernel.backward_groups;
  return tiles <= kShortForwardTiles && kernel.forward_groups[tiles - 1] > 0;
}

bool has_narrow_strides(const AttentionProblem& problem) {
  // This bounds the strides of any copy in the workspace.
  if (problem.query_heads * larger(problem.queries, problem.keys) >= 1 << 26) return false;
  const AttentionLayouts& all = problem.layouts;
  uint64_t bits = 0;
  for (const Layout* each : {&all.q, &all.k, &all.v, &all.out, &all.lse, &all.row_stats,
                             &all.grad_out, &all.grad_lse, &all.grad_q, &all.grad_k, &all.grad_v}) {
    int64_t strides = each->head | each->row | each->column;
    for (int axis = 0; axis < problem.batch.axes; ++axis) strides |= each->batch[axis];
    bits |= static_cast<uint64_t>(strides);
  }
  return bits >> 32 == 0;
}

bool short_is_faster(const AttentionProblem& problem, const GpuInfo& gpu) {
  // The decode kernel fills a slab with the queries of several heads.
  if (problem.pass == Pass::forward && !is_packed(problem) && problem.queries <= 4 &&
      problem.group_heads() > 8) {
    return false;
  }
  if (problem.pass == Pass::backward && problem.layouts.grad_bias.present()) {
    constexpr int64_t kMostBiasSumBytes = 64 << 20;  // they should stay in the L2 cache
    Planner planner(problem, gpu, problem.batch.count());
    planner.backward();
    if (planner.shares_bias_gradient() &&
        planner.bias_sum_tiles() > kMostBiasSumBytes / kBiasSumBytes)
      return false;
  }
  // Every sequence gets the blocks of the longest.
  if (is_packed(problem)) {
    const int64_t tiles = tiles_of(problem.longest_queries);
    const int64_t real = varlen::most_tiles(problem.queries, problem.packed_sequences, kShortTile);
    if (tiles > 4 && problem.packed_sequences * tiles > 2 * real) return false;
  }
  return true;
}

ShortPlan plan_short_attention(const AttentionProblem& problem, const GpuInfo& gpu,
                               const CommonGpuPlan& common, WorkspaceLayout& workspace) {
  Planner planner(problem, gpu, is_packed(problem) ? problem.packed_sequences : common.items);
  if (problem.pass == Pass::forward) return planner.forward();
  ShortPlan plan = planner.backward();
  if (planner.shares_bias_gradient())
    plan.bias_sums_offset = workspace.reserve({planner.bias_sum_tiles(), kBiasSumBytes});
  return plan;
}

std::string describe(const ShortPlan& plan) {
  constexpr std::array kNames = {"plain", "masked", "biased", "general"};
  return concatenate("kernel: cuda sm90 (short rows)\n", kNames.at(static_cast<size_t>(plan.tier)),
                     " tier, ", plan.blocks(), " blocks of ", plan.groups,
                     " warpgroups, each of which holds ", plan.key_tiles * kShortTile, " keys x ",
                     kShortKernels.at(static_cast<size_t>(plan.kernel)).features, " features\n");
}

}  // namespace attentile
