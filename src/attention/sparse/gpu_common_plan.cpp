#include "attention/sparse/gpu_common_plan.hpp"

#include "base/failure.hpp"
#include "base/key_range.hpp"

namespace attentile {
namespace {

// Each chunk has a counter for every block of keys, and takes its lists one after another.
int64_t count_chunks(const SparseAttentionProblem& problem, const GpuInfo& gpu, int64_t matrices) {
  constexpr int64_t kLeast = 8;
  constexpr int64_t kMost = 256;
  const int64_t lists = problem.query_blocks();
  const int64_t affordable = lists * problem.lists.entries / problem.key_blocks();
  const int64_t useful = ceil_div(int64_t{8} * gpu.multiprocessors, matrices);
  const int64_t chunks = smaller(clamped(affordable, kLeast, kMost), useful);
  return ceil_div(lists, ceil_div(lists, chunks));
}

InverseListsPlan plan_inverse_lists(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                    bool with_entries, WorkspaceLayout& workspace) {
  const int64_t entries = problem.query_blocks() * problem.lists.entries;
  if (entries > UINT32_MAX) {
    fail(Fault::unsupported, "indices has ", entries,
         " entries for one head; the limit is 2^32 - 1 in the backward pass");
  }
  InverseListsPlan plan;
  plan.batch = problem.dense.batch;
  plan.runs.row = 1;
  plan.runs.head = problem.key_blocks();
  plan.matrices = problem.lists.heads;
  for (int axis = plan.batch.axes - 1; axis >= 0; --axis) {
    const bool shared = problem.lists.indices.batch[axis] == 0;
    if (shared) plan.batch.sizes[axis] = 1;
    plan.runs.batch[axis] = shared ? 0 : plan.matrices * plan.runs.head;
    plan.matrices *= plan.batch.sizes[axis];
  }
  plan.chunks = count_chunks(problem, gpu, plan.matrices);
  plan.counts_offset =
      workspace.reserve({plan.matrices, plan.chunks, problem.key_blocks(), sizeof(uint32_t)});
  plan.totals_offset = workspace.reserve({plan.matrices, sizeof(uint32_t)});
  plan.runs_offset =
      workspace.reserve({plan.matrices, problem.key_blocks(), sizeof(Range<int64_t>)});
  plan.query_blocks_offset = workspace.reserve({plan.matrices, entries, sizeof(int32_t)});
  if (with_entries)
    plan.entries_offset = workspace.reserve({plan.matrices, entries, sizeof(int32_t)});
  return plan;
}

}  // namespace

KeyTermsPlan plan_key_terms(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                            SparseCommonPlan& plan, WorkspaceLayout& workspace) {
  // Enough for a wave to outlast its two launches many times over.
  constexpr int64_t kBytesPerMultiprocessor = int64_t{2} << 20;
  plan.sums_keys = plan.reads_inverse_lists = plan.reads_inverse_entries = true;
  const int64_t list_bytes = list_positions(problem) * int64_t{sizeof(float)} *
                             (problem.dense.key_features + problem.dense.value_features);
  const int64_t lists = clamped<int64_t>(kBytesPerMultiprocessor * gpu.multiprocessors / list_bytes,
                                         1, count_lists(problem, plan));
  return {lists, workspace.reserve({lists, list_bytes})};
}

void plan_key_gradient_passes(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                              SparseCommonPlan& plan, WorkspaceLayout& workspace) {
  const AttentionProblem& dense = problem.dense;
  const AttentionLayouts& layouts = dense.layouts;
  if (!layouts.grad_k.present() && !layouts.grad_v.present()) return;
  plan.inverse = plan_inverse_lists(problem, gpu, plan.reads_inverse_entries, workspace);
  if (!plan.sums_keys) return;
  const int64_t sum_size = dense.type() == ElementType::float32 ? sizeof(double) : sizeof(float);
  const auto reserve = [&](const Layout& gradient, int64_t heads, int64_t features) {
    return workspace.reserve(
        {gradient.present() ? plan.dense.items : 0, heads, dense.keys, features, sum_size});
  };
  plan.key_sums_offset = reserve(layouts.grad_k, dense.key_heads, dense.key_features);
  plan.value_sums_offset = reserve(layouts.grad_v, dense.value_heads, dense.value_features);
  plan.sum_bytes = workspace.bytes() - plan.key_sums_offset;
}

}  // namespace attentile
