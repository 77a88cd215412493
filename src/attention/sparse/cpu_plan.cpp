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

int64_t keys_in_list(const SparseAttentionProblem& problem) {
  const int64_t block_keys = std::min(problem.lists.block_keys, problem.dense.keys);
  WorkspaceLayout{}.reserve({problem.lists.entries, block_keys, 8});  // throws before an overflow
  return problem.lists.entries * block_keys;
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
  const KeyLists& lists = problem.lists;
  const int64_t per_list = problem.dense.query_heads / lists.heads;
  // A group may start this far into the heads of a list.
  const int64_t lead = per_list - std::gcd(per_list, group.query_heads);
  const int64_t heads = std::min(ceil_div(lead + group.query_heads, per_list), lists.heads);
  return work_of(own_items(problem.dense, group, lists.indices), heads, problem.query_blocks(),
                 lists.entries);
}

void plan_gradients(const SparseAttentionProblem& problem, CpuSparsePlan& plan) {
  const AttentionProblem& dense = problem.dense;
  CpuAttentionPlan& kernels = plan.kernels;
  form_gradient_groups(dense, plan.lists.keys, kernels);
  const GradientGroupLayout& group = kernels.gradient_group;
  int64_t rows = dense.keys;
  const double entries = entries_in_group(problem, group);
  if (entries < static_cast<double>(problem.key_blocks()) &&
      (dense.layouts.grad_k.present() || dense.layouts.grad_v.present())) {
    plan.lists.slots = static_cast<int64_t>(entries);
    plan.lists.table_bits = std::bit_width(static_cast<uint64_t>(plan.lists.slots)) + 1;
    rows = plan.lists.slots * problem.lists.block_keys;
  }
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
  const int64_t granules = ceil_div(kernels.block_queries * kernels.folded_heads, kCpuRowGranule);
  lists.positions = ceil_div(lists.keys, kernels.key_splits) + kSparePositions;
  WorkspaceLayout scratch;
  lists.listed_keys = scratch.reserve({lists.positions, 8});
  lists.seeing_rows = scratch.reserve({granules, lists.positions, 4});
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
  const CpuExtent extent{dense.batch.count() * problem.query_blocks(), problem.lists.block_queries,
                         plan.lists.keys, dense.query_heads / problem.lists.heads};
  kernels.threads = useful_threads(cpu_work(dense, extent), cpu.threads);
  const double threads = kernels.threads == 1 ? 0 : static_cast<double>(kernels.threads);
  choose_blocks(dense, extent, threads, kernels);
  count_blocks(problem, plan);
  if (dense.pass == Pass::forward) {
    split_keys(dense, extent, threads, kernels);
  } else {
    plan_gradients(problem, plan);
  }
  lay_out_workspace(dense, plan.lists.keys, 0, kernels);
  lay_out_lists(plan);
  return plan;
}

std::string describe(const CpuSparsePlan& plan) { return describe(plan.kernels); }

}  // namespace attentile
