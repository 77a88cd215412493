#include "attention/plans/cpu_plan.hpp"

#include <algorithm>
#include <numeric>

#include "attention/plans/cpu_blocks.hpp"
#include "base/failure.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

// Adding up more float32 terms than this one by one costs more accuracy than a gradient can spare.
constexpr int64_t kMaxPlainTerms = 1024;

int64_t wide_bytes(const AttentionProblem& problem) { return size_of(wide_type(problem.type())); }

// An odd number of granules, so that a column of a tile spreads over all cache sets.
int64_t pitch_for(int64_t features) {
  return (ceil_div(features, kCpuFeatureGranule) | 1) * kCpuFeatureGranule;
}

// The batch items of a gradient that one gradient group writes.
int64_t own_items(const AttentionProblem& problem, const GradientGroupLayout& gradient_group,
                  const Layout& gradient) {
  int64_t items = 1;
  for (int axis = 0; axis < problem.batch.axes; ++axis) {
    if (gradient_group.shares_axis[axis] && gradient.batch[axis] != 0)
      items *= problem.batch.sizes[axis];
  }
  return items;
}

// The count that leaves the fewest threads idle, given that each part repacks the queries.
int64_t choose_parts(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  const int64_t blocks = own_items(problem, plan.gradient_group, problem.layouts.grad_q) *
                         (plan.gradient_group.query_heads / plan.folded_heads) * plan.query_blocks;
  const int64_t most = std::min({plan.threads, blocks, ceil_div(problem.keys, kCpuTileKeys)});
  const auto time_with = [&](int64_t parts) {
    const auto rounds =
        static_cast<double>(ceil_div(plan.gradient_group.count * parts, plan.threads));
    const double repacking = 32.0 * static_cast<double>(parts) / static_cast<double>(problem.keys);
    const double waiting = parts > 1 ? 0.1 : 0;  // for the slowest part of each round
    return rounds / static_cast<double>(parts) * (1 + repacking + waiting);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= most; ++parts) {
    if (time_with(parts) < time_with(best)) best = parts;
  }
  return best;
}

void form_groups(const AttentionProblem& problem, CpuAttentionPlan& plan) {
  const auto& layouts = problem.layouts;
  GradientGroupLayout& gradient_group = plan.gradient_group;
  const int64_t per_key_head = problem.query_heads / problem.key_heads;
  const int64_t per_value_head = problem.query_heads / problem.value_heads;
  gradient_group.query_heads = std::lcm(per_key_head, per_value_head);
  gradient_group.count = problem.query_heads / gradient_group.query_heads;
  for (int axis = 0; axis < problem.batch.axes; ++axis) {
    for (const Layout* gradient : {&layouts.grad_q, &layouts.grad_k, &layouts.grad_v}) {
      gradient_group.shares_axis[axis] |= gradient->present() && gradient->batch[axis] == 0;
    }
    if (!gradient_group.shares_axis[axis]) gradient_group.count *= problem.batch.sizes[axis];
  }

  WorkspaceLayout sums;
  const auto reserve = [&](const Layout& gradient, int64_t heads, int64_t rows, int64_t pitch) {
    const int64_t items = gradient.present() ? own_items(problem, gradient_group, gradient) : 0;
    return sums.reserve({items, heads, rows, pitch, wide_bytes(problem)});
  };
  gradient_group.grad_q =
      reserve(layouts.grad_q, gradient_group.query_heads, problem.queries, plan.key_pitch);
  gradient_group.grad_k = reserve(layouts.grad_k, gradient_group.query_heads / per_key_head,
                                  problem.keys, plan.key_pitch);
  gradient_group.grad_v = reserve(layouts.grad_v, gradient_group.query_heads / per_value_head,
                                  problem.keys, plan.value_pitch);
  if (plan.blocks / gradient_group.count > kMaxPlainTerms)
    gradient_group.errors = sums.reserve({sums.bytes()});
  gradient_group.bytes = sums.bytes();
  gradient_group.parts = choose_parts(problem, plan);
}

CpuScratchLayout lay_out_scratch(const AttentionProblem& problem, const CpuAttentionPlan& plan) {
  const int64_t element = wide_bytes(problem);
  const int64_t rows = round_up(plan.block_queries * plan.folded_heads, kCpuRowGranule);
  const bool paired = plan.pairs != PairProduct::none;
  // AMX reads 16 rows at a time, from any key on.
  const int64_t keys = paired ? kCpuTileKeys + 16 : std::min(problem.keys, kCpuTileKeys);
  WorkspaceLayout buffers;
  CpuScratchLayout scratch;
  scratch.queries = buffers.reserve({rows, plan.key_pitch, element});
  scratch.keys = buffers.reserve({keys, plan.key_pitch, element});
  scratch.values = buffers.reserve({keys, plan.value_pitch, element});
  if (problem.pass == Pass::forward) {
    scratch.scores = buffers.reserve({kCpuTileKeys, kCpuRowGranule, element});
    scratch.sums = buffers.reserve({rows, plan.value_pitch, element});
    for (int64_t* totals : {&scratch.totals, &scratch.segment_totals}) {
      *totals = buffers.reserve({rows, plan.value_pitch + kCpuFeatureGranule, element});
    }
  } else {
    scratch.scores = buffers.reserve({kCpuTileKeys, rows + kCpuFeatureGranule, element});
    scratch.grad_scores = buffers.reserve({kCpuTileKeys, rows + kCpuFeatureGranule, element});
    scratch.cap_slopes = buffers.reserve({kCpuTileKeys, kCpuRowGranule, element});
    scratch.sums = buffers.reserve({rows, plan.key_pitch, element});
    scratch.query_rows = buffers.reserve({rows, plan.key_pitch, element});
    scratch.grad_out = buffers.reserve({rows, plan.value_pitch, element});
    scratch.grad_out_rows = buffers.reserve({rows, plan.value_pitch, element});
    scratch.bias_sums =
        buffers.reserve({problem.layouts.grad_bias.present() ? rows : 0, kCpuBiasKeys, 8});
  }
  if (paired) {
    scratch.paired_keys =
        buffers.reserve({kCpuTileKeys / 2, std::max(plan.key_pitch, plan.value_pitch), 4});
  }
  if (paired && problem.layouts.k.type == ElementType::float8) {
    scratch.bfloat16_keys = buffers.reserve({keys, plan.key_pitch, 2});
    scratch.bfloat16_values = buffers.reserve({keys, plan.value_pitch, 2});
  }
  if (paired && problem.pass == Pass::backward) {
    scratch.paired_weights = buffers.reserve({keys, kCpuKeptPitch, 4});
    scratch.paired_gradients = buffers.reserve({keys, kCpuKeptPitch, 4});
  }
  scratch.bytes = buffers.bytes();
  return scratch;
}

}  // namespace

CpuAttentionPlan plan_cpu_attention(const AttentionProblem& problem, const CpuInfo& cpu) {
  CpuAttentionPlan plan;
  plan.pass = problem.pass;
  plan.instruction_set = cpu.instruction_set;
  if (!problem.has_rows()) return plan;

  plan.key_pitch = pitch_for(problem.key_features);
  plan.value_pitch = pitch_for(problem.value_features);
  plan.queries = {0, problem.queries};
  const bool forward = problem.pass == Pass::forward;
  const bool by_sequence =
      problem.has_cache() || (forward && problem.batch_invariant && problem.packed_sequences > 0);
  const bool packed = by_sequence && problem.longest_queries > 0;
  const CpuExtent extent{problem.batch.count(), packed ? problem.longest_queries : problem.queries,
                         problem.keys};
  const int64_t sequences = std::max(extent.items, problem.packed_sequences);
  plan.threads = useful_threads(
      cpu_work(problem, {by_sequence ? sequences : extent.items, extent.queries, extent.keys}),
      cpu.threads);
  // The scratch must suit every sequence, so it is laid out for the largest blocks.
  const double threads = plan.threads == 1 || by_sequence ? 0 : static_cast<double>(plan.threads);
  choose_blocks(problem, extent, threads, plan);
  if (by_sequence) {
    plan.split_bytes = split_room(problem, plan);
  } else if (forward) {
    choose_key_splits(problem, extent, threads, split_room(problem, plan), plan);
    plan.split_bytes = split_bytes(problem, plan);
    plan.threads = std::min(plan.threads, plan.end_of_work());
  } else {
    form_groups(problem, plan);
  }
  plan.scratch = lay_out_scratch(problem, plan);

  const int64_t element = wide_bytes(problem);
  WorkspaceLayout workspace;
  workspace.reserve({plan.threads, plan.scratch.bytes});
  plan.split_totals = workspace.reserve({plan.split_bytes});
  if (by_sequence) plan.sequence_plans = workspace.reserve({sequences, sizeof(CpuAttentionPlan)});
  if (problem.pass == Pass::backward) {
    plan.row_terms =
        workspace.reserve({problem.batch.count(), problem.query_heads, problem.queries, element});
    plan.row_sums = workspace.reserve(
        {problem.batch.count(), problem.query_heads, problem.queries, sizeof(CpuRowSums)});
    // A gradient group in one part is finished by the worker that starts it, which then reuses the
    // sums.
    const int64_t at_once = plan.gradient_group.parts == 1
                                ? std::min(plan.threads, plan.gradient_group.count)
                                : plan.gradient_group.count;
    plan.group_sums = workspace.reserve({at_once, plan.gradient_group.bytes});
  }
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const CpuAttentionPlan& plan) {
  const bool forward = plan.pass == Pass::forward;
  const char* forward_kernel = plan.decode ? "decode" : "prefill";
  const std::string splits =
      plan.sequence_plans ? "chosen for each sequence, as are its kernel and tiles"
                          : std::to_string(forward ? plan.key_splits : plan.gradient_group.parts);
  return concatenate("kernel: cpu ", name_of(plan.instruction_set), ' ',
                     forward ? forward_kernel : "backward", "\ntiles: ", plan.block_queries,
                     " queries x ", plan.folded_heads, " heads x ", kCpuTileKeys,
                     " keys\nsplits: ", splits, "\nthreads: ", plan.threads, '\n',
                     plan.pairs == PairProduct::none ? "" : "products: pairs of bfloat16\n");
}

}  // namespace attentile
