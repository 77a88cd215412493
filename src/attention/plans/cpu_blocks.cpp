#include "attention/plans/cpu_blocks.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "base/workspace.hpp"

namespace attentile {
namespace {

constexpr int64_t kMaxFoldedHeads = 64;
// A block's own buffers should leave room for the tiles in a 512 KB second-level cache.
constexpr int64_t kBlockBytes = int64_t{256} << 10;
// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 5e5;
// Enough work items for each thread that the last to finish is not far behind.
constexpr int64_t kItemsPerThread = 4;
// Fewer tiles would not pay for merging their totals.
constexpr int64_t kLeastSplitTiles = 4;
// Under batch_invariant a row has about this many segments, which are then its splits.
constexpr int64_t kFixedSegments = 32;

int64_t heads_to_fold(const AttentionProblem& problem, const CpuExtent& extent) {
  const int64_t sharing = std::gcd(problem.group_heads(), extent.list_heads);
  // A list of one query has no other rows to spread the cost of gathering its keys over.
  const bool only_heads = extent.list_heads > 0 && extent.queries == 1;
  int64_t folded = std::min(sharing, only_heads ? 2 * kMaxFoldedHeads : kMaxFoldedHeads);
  while (sharing % folded != 0) --folded;
  return folded;
}

// Where heads take turns in memory, token by token or in small pages, a block that read one of them
// would keep jumping. With few keys, fewer blocks save the cost of starting each.
int64_t groups_to_fold(const AttentionProblem& problem, const CpuExtent& extent, int64_t group) {
  const auto& layouts = problem.layouts;
  const auto readable_in_place = [](const Layout& layout, int64_t features) {
    return layout.column == 1 && features % kCpuFeatureGranule == 0;
  };
  const bool possible = !layouts.weights.present() && problem.key_heads == problem.value_heads &&
                        group == problem.group_heads() &&
                        readable_in_place(layouts.k, problem.key_features) &&
                        readable_in_place(layouts.v, problem.value_features);
  const bool interleaved = std::abs(layouts.k.head) / kCpuTileKeys < std::abs(layouts.k.row);
  if (!possible || (!interleaved && extent.keys > kCpuTileKeys)) return 1;
  const int64_t alike = std::gcd(problem.key_heads, extent.list_heads / group);
  int64_t groups = std::min(kCpuRowGranule / padded_decode_rows(group * extent.queries), alike);
  while (alike % groups != 0) --groups;
  return groups;
}

PairProduct choose_pairs(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  // A scale of 0 is no power of two, and so cannot be folded into the queries' exponents.
  const bool possible = problem.type() == ElementType::bfloat16 && !plan.decode &&
                        problem.scale != 0 && problem.key_features > 0 &&
                        problem.value_features > 0;
  if (possible && plan.instruction_set == InstructionSet::amx) return PairProduct::amx;
  if (possible && plan.instruction_set == InstructionSet::avx512_bf16)
    return PairProduct::avx512_bf16;
  return PairProduct::none;
}

// The products are the same in both passes, which must round the logits alike.
void choose_products(const AttentionProblem& problem, const CpuExtent& extent,
                     CpuAttentionPlan& plan) {
  plan.folded_heads = heads_to_fold(problem, extent);
  plan.folded_groups = 1;
  // The backward pass of packed sequences does not tell them apart, and so cannot decode only some.
  const bool may_decode = !problem.batch_invariant || problem.packed_sequences == 0;
  const bool listed = extent.list_heads > 0 && problem.type() == ElementType::float32;
  const int64_t most_rows = listed ? kCpuMaxListedDecodeRows : kCpuMaxDecodeRows;
  plan.decode = may_decode && extent.queries <= most_rows / plan.folded_heads;
  if (plan.decode && problem.pass == Pass::forward) {
    plan.folded_groups = groups_to_fold(problem, extent, plan.folded_heads);
    plan.folded_heads *= plan.folded_groups;
  }
  plan.pairs = choose_pairs(problem, plan);
}

int64_t totals_bytes(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  return (plan.value_pitch + kCpuFeatureGranule) * size_of(wide_type(problem.type()));
}

}  // namespace

double cpu_work(const AttentionProblem& problem, const CpuExtent& extent) {
  // With few rows the time goes into reading keys and values, which costs as much as 8 rows do.
  const int64_t group = heads_to_fold(problem, extent);
  const int64_t groups = extent.items * (problem.query_heads / group);
  return static_cast<double>(groups) *
         static_cast<double>(std::max(extent.queries * group, int64_t{8})) *
         static_cast<double>(extent.keys + 16) *
         static_cast<double>(problem.key_features + problem.value_features + 16);
}

int64_t useful_threads(double work, int64_t available) {
  const auto most = static_cast<double>(std::clamp<int64_t>(available, 1, 1 << 16));
  return static_cast<int64_t>(std::clamp(work / kWorkPerThread, 1.0, most));
}

void choose_blocks(const AttentionProblem& problem, const CpuExtent& extent, double threads,
                   CpuAttentionPlan& plan) {
  choose_products(problem, extent, plan);
  const int64_t groups = extent.items * (problem.query_heads / plan.folded_heads);
  const bool forward = problem.pass == Pass::forward;
  const int64_t copies = forward ? 1 : 2;
  const int64_t features = std::max<int64_t>(problem.key_features + problem.value_features, 1);
  int64_t rows = std::clamp(kBlockBytes / copies / size_of(wide_type(problem.type())) / features,
                            2 * kCpuRowGranule, kCpuMaxBlockRows / copies);
  // Pairs are smaller, and the processors that multiply them have at least twice that cache.
  if (plan.pairs != PairProduct::none) rows = std::min(2 * rows, kCpuMaxBlockRows);
  // Whole vectors of rows where the head count allows it.
  const int64_t step = kCpuRowGranule / std::gcd(kCpuRowGranule, plan.folded_heads);
  const bool fixed = problem.batch_invariant && forward;
  if (fixed) rows = std::min(rows, kCpuMaxBlockRows / 2);
  do {
    const int64_t queries = std::max<int64_t>(rows / plan.folded_heads, 1);
    plan.block_queries = queries < step || plan.decode ? queries : queries / step * step;
    plan.query_blocks = ceil_div(extent.queries, plan.block_queries);
    plan.blocks = groups * plan.query_blocks;
    rows /= 2;
  } while (!fixed && static_cast<double>(plan.blocks) < kItemsPerThread * threads &&
           rows >= 2 * kCpuRowGranule);
  plan.block_queries = std::min(plan.block_queries, std::max<int64_t>(extent.queries, 1));
}

void choose_key_splits(const AttentionProblem& problem, const CpuExtent& extent, double threads,
                       int64_t room, CpuAttentionPlan& plan) {
  const int64_t tiles = extent.keys / kCpuTileKeys;
  const auto items = static_cast<int64_t>(std::ceil(kItemsPerThread * threads));
  // Weights are written by the worker that knows the whole row's sum.
  const int64_t wanted = problem.layouts.weights.present() ? 1 : ceil_div(items, plan.blocks);
  plan.key_splits = std::max<int64_t>(std::min(wanted, tiles / kLeastSplitTiles), 1);
  if (problem.batch_invariant) {
    const int64_t least = plan.decode ? kLeastSplitTiles : 4 * kLeastSplitTiles;
    plan.segment_tiles = std::clamp(tiles / kFixedSegments, least, kCpuSegmentTiles);
    // The keys in sight may begin and end anywhere in a segment.
    if (plan.key_splits > 1)
      plan.key_splits = ceil_div(extent.keys, plan.segment_tiles * kCpuTileKeys) + 1;
  }
  const int64_t rows = plan.blocks * plan.block_queries * plan.folded_heads;
  if (rows > room / totals_bytes(problem, plan) / plan.key_splits) plan.key_splits = 1;
}

void split_keys(const AttentionProblem& problem, const CpuExtent& extent, double threads,
                CpuAttentionPlan& plan) {
  choose_key_splits(problem, extent, threads, split_room(problem, plan), plan);
  plan.split_bytes = split_bytes(problem, plan);
  plan.threads = std::min(plan.threads, plan.end_of_work());
}

int64_t split_bytes(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  if (plan.key_splits == 1) return 0;
  return plan.blocks * plan.key_splits * plan.block_queries * plan.folded_heads *
         totals_bytes(problem, plan);
}

int64_t split_room(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  if (plan.threads == 1) return 0;
  // Rounding each sequence's splits up at most doubles the work items.
  const int64_t rows = problem.batch_invariant
                           ? (kFixedSegments + 2) * kCpuRowGranule
                           : 2 * round_up(plan.block_queries * plan.folded_heads, kCpuRowGranule);
  WorkspaceLayout room;  // throws before an overflow
  room.reserve({kItemsPerThread, plan.threads, rows, totals_bytes(problem, plan)});
  return room.bytes();
}

}  // namespace attentile
