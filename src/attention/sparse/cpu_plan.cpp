#include <algorithm>
#include <bit>
#include <numeric>

#include "attention/plans/cpu_blocks.hpp"
#include "attention/sparse/plan.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

// Reading ahead, and in whole vectors, passes the last position by less than this.
constexpr int64_t kSparePositions = 32;
// Gathering a key for a few rows takes about as long as this many more rows would.
constexpr int64_t kGatheringRows = 6;
// Merging the lists of more rows than this gains too little.
constexpr int64_t kMostMergedRows = 16;
// Clearing a key's sums in fresh memory, and adding them to others, takes as long as this many
// rows.
constexpr double kCopyingRows = 64;
// Copies of the sums for k and v take no more room than those for q do, or than this many numbers.
constexpr double kSpareSums = 1 << 24;

int64_t keys_in_list(const SparseAttentionProblem& problem) {
  const int64_t block_keys = std::min(problem.lists.block_keys, problem.dense.keys);
  WorkspaceLayout{}.reserve({problem.lists.entries, block_keys, 8});  // throws before an overflow
  return problem.lists.entries * block_keys;
}

// Lists that name a good part of all keys overlap so much that it is faster to take many at once.
bool should_merge(const SparseAttentionProblem& problem, int64_t listed_keys) {
  const int64_t heads = problem.group_heads();
  const int64_t rows = problem.lists.block_queries * heads;
  const bool countable = problem.lists.entries <= UINT32_MAX;
  return countable && rows <= kMostMergedRows && problem.dense.queries * heads >= kCpuRowGranule &&
         work_of(rows, problem.dense.keys) < work_of(rows + kGatheringRows, listed_keys);
}

CpuExtent extent_of(const SparseAttentionProblem& problem, const CpuListsPlan& lists) {
  const AttentionProblem& dense = problem.dense;
  const int64_t list_heads = dense.query_heads / problem.lists.heads;
  if (lists.merged) return {dense.batch.count(), dense.queries, lists.places, list_heads};
  return {dense.batch.count() * problem.query_blocks(), problem.lists.block_queries, lists.places,
          list_heads};
}

// The extent's blocks are those of one list. The last list may have fewer.
void count_blocks(const SparseAttentionProblem& problem, CpuSparsePlan& plan) {
  const AttentionProblem& dense = problem.dense;
  CpuAttentionPlan& kernels = plan.kernels;
  const int64_t queries = problem.lists.block_queries;
  plan.lists.blocks_per_list = kernels.query_blocks;
  kernels.query_blocks = dense.queries / queries * plan.lists.blocks_per_list +
                         ceil_div(dense.queries % queries, kernels.block_queries);
  kernels.blocks =
      dense.batch.count() * (dense.query_heads / kernels.folded_heads) * kernels.query_blocks;
}

// No gradient group has more entries in its lists.
double entries_in_group(const SparseAttentionProblem& problem, const GradientGroupLayout& group) {
  const ListShape& lists = problem.lists;
  const int64_t per_list = problem.dense.query_heads / lists.heads;
  // A group may start this far into the heads of a list.
  const int64_t lead = per_list - std::gcd(per_list, group.query_heads);
  const int64_t heads = std::min(ceil_div(lead + group.query_heads, per_list), lists.heads);
  return work_of(own_items(problem.dense, group, lists.indices), heads, problem.query_blocks(),
                 lists.entries);
}

// Short lists are not worth dealing into parts, so threads need sums of their own, of `rows` keys.
CpuCopyCosts copy_costs(const AttentionProblem& problem, int64_t rows, const CpuSparsePlan& plan) {
  const CpuAttentionPlan& kernels = plan.kernels;
  const GradientGroupLayout& group = kernels.gradient_group;
  const auto size_of_sums = [&](const Layout& gradient, int64_t heads, int64_t tokens,
                                int64_t pitch) {
    return work_of(own_items(problem, group, gradient),
                   group.query_heads / (problem.query_heads / heads), tokens, pitch);
  };
  const AttentionLayouts& layouts = problem.layouts;
  const double of_queries =
      size_of_sums(layouts.q, problem.query_heads, problem.queries, kernels.key_pitch);
  const double copy =
      size_of_sums(layouts.grad_k, problem.key_heads, rows + 1, kernels.key_pitch) +
      size_of_sums(layouts.grad_v, problem.value_heads, rows + 1, kernels.value_pitch);
  const double room = std::max(of_queries, kSpareSums / static_cast<double>(group.count));
  const double work = work_of(kernels.blocks / group.count,
                              kernels.block_queries * kernels.folded_heads + kGatheringRows,
                              plan.lists.places + 1, kernels.key_pitch + kernels.value_pitch);
  return {1 + static_cast<int64_t>(std::min(room / copy, static_cast<double>(kernels.threads))),
          kCopyingRows * copy / work};
}

void plan_gradients(const SparseAttentionProblem& problem, CpuSparsePlan& plan) {
  const AttentionProblem& dense = problem.dense;
  CpuAttentionPlan& kernels = plan.kernels;
  form_gradient_groups(dense, kernels);
  const GradientGroupLayout& group = kernels.gradient_group;
  int64_t rows = dense.keys;
  const double entries = entries_in_group(problem, group);
  if (entries < static_cast<double>(problem.key_blocks()) &&
      (dense.layouts.grad_k.present() || dense.layouts.grad_v.present())) {
    plan.lists.slots = static_cast<int64_t>(entries);
    plan.lists.table_bits = std::bit_width(static_cast<uint64_t>(plan.lists.slots)) + 1;
    rows = plan.lists.slots * problem.lists.block_keys;
  }
  choose_parts(dense, plan.lists.places, copy_costs(dense, rows, plan), kernels);
  // Every entry might name the same key. A 16-bit result would not show the sum's errors.
  const bool many_terms =
      size_of(dense.type()) > 2 && work_of(kernels.blocks / group.count, problem.lists.entries) >
                                       static_cast<double>(kCpuMaxPlainTerms);
  if (many_terms) {  // each row of sums then ends with a count of its terms
    kernels.key_pitch = cpu_pitch_for(dense.key_features + kCpuFeatureGranule);
    kernels.value_pitch = cpu_pitch_for(dense.value_features + kCpuFeatureGranule);
  }
  // The batch items that add to one item of the gradient of q.
  const int64_t items = dense.batch.count() /
                        (group.count / (dense.query_heads / group.query_heads)) /
                        own_items(dense, group, dense.layouts.grad_q);
  lay_out_gradient_sums(dense, rows, items > kCpuMaxPlainTerms, many_terms, kernels);
}

void lay_out_lists(CpuSparsePlan& plan) {
  const CpuAttentionPlan& kernels = plan.kernels;
  CpuListsPlan& lists = plan.lists;
  const int64_t rows = round_up(kernels.block_queries * kernels.folded_heads, kCpuRowGranule);
  lists.positions = ceil_div(lists.places, kernels.key_splits) + kSparePositions;
  WorkspaceLayout scratch;
  const auto bits = [&] { return scratch.reserve({rows / 8, lists.positions}); };
  // Lists are merged from this buffer, one at a time.
  lists.listed_keys =
      scratch.reserve({std::max(lists.positions, lists.merged ? lists.keys : 0), 8});
  lists.seeing_rows = bits();
  if (lists.merged) {
    lists.listing_rows = bits();
    lists.repeating_rows = bits();
    lists.repeats = scratch.reserve({rows, lists.positions, 4});
  }
  lists.scratch_bytes = scratch.bytes();

  WorkspaceLayout table;
  if (lists.table_bits != 0) table.reserve({(int64_t{1} << lists.table_bits) + lists.slots, 8});
  lists.table_bytes = table.bytes();

  WorkspaceLayout workspace;
  workspace.reserve({kernels.workspace_bytes});
  lists.scratch = workspace.reserve({kernels.threads, lists.scratch_bytes});
  lists.tables = workspace.reserve({kernels.gradient_group.at_once, lists.table_bytes});
  plan.workspace_bytes = workspace.bytes();
}

}  // namespace

CpuSparsePlan plan_for(const SparseAttentionProblem& problem, const CpuInfo& cpu) {
  const AttentionProblem& dense = problem.dense;
  CpuSparsePlan plan{.kernels = start_cpu_plan(dense, cpu), .lists = {}};
  if (!dense.has_rows()) return plan;

  CpuAttentionPlan& kernels = plan.kernels;
  plan.lists.keys = keys_in_list(problem);
  plan.lists.merged = should_merge(problem, plan.lists.keys);
  plan.lists.places = plan.lists.merged ? dense.keys : plan.lists.keys;
  const CpuExtent extent = extent_of(problem, plan.lists);
  kernels.threads = useful_threads(cpu_work(dense, extent), cpu.threads);
  const double threads = kernels.threads == 1 ? 0 : static_cast<double>(kernels.threads);
  choose_blocks(dense, extent, threads, kernels);
  if (!plan.lists.merged) count_blocks(problem, plan);
  if (dense.pass == Pass::forward) {
    split_keys(dense, extent, threads, kernels);
  } else {
    plan_gradients(problem, plan);
  }
  lay_out_workspace(dense, plan.lists.places, 0, kernels);
  lay_out_lists(plan);
  return plan;
}

std::string describe(const CpuSparsePlan& plan) {
  return describe(plan.kernels) +
         (plan.lists.merged ? "merged: the lists of each tile's queries\n" : "");
}

}  // namespace attentile
