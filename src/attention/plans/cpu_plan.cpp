#include "attention/plans/cpu_plan.hpp"

#include <algorithm>
#include <numeric>

#include "attention/plans/cpu_blocks.hpp"
#include "base/failure.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

int64_t wide_bytes(const AttentionProblem& problem) { return size_of(wide_type(problem.type())); }

CpuScratchLayout lay_out_scratch(const AttentionProblem& problem, int64_t most_keys,
                                 const CpuAttentionPlan& plan) {
  const int64_t element = wide_bytes(problem);
  const int64_t rows = round_up(plan.block_queries * plan.folded_heads, kCpuRowGranule);
  const bool paired = plan.pairs != PairProduct::none;
  // AMX reads 16 rows at a time, from any key on.
  const int64_t keys = paired ? kCpuTileKeys + 16 : std::min(most_keys, kCpuTileKeys);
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

int64_t cpu_pitch_for(int64_t features) {
  return (ceil_div(features, kCpuFeatureGranule) | 1) * kCpuFeatureGranule;
}

int64_t own_items(const AttentionProblem& problem, const GradientGroupLayout& gradient_group,
                  const Layout& tensor) {
  int64_t items = 1;
  for (int axis = 0; axis < problem.batch.axes; ++axis) {
    if (gradient_group.shares_axis[axis] && tensor.batch[axis] != 0)
      items *= problem.batch.sizes[axis];
  }
  return items;
}

CpuAttentionPlan start_cpu_plan(const AttentionProblem& problem, const CpuInfo& cpu) {
  CpuAttentionPlan plan;
  plan.pass = problem.pass;
  plan.instruction_set = cpu.instruction_set;
  if (!problem.has_rows()) return plan;
  plan.key_pitch = cpu_pitch_for(problem.key_features);
  plan.value_pitch = cpu_pitch_for(problem.value_features);
  plan.queries = {0, problem.queries};
  return plan;
}

void form_gradient_groups(const AttentionProblem& problem, CpuAttentionPlan& plan) {
  const auto& layouts = problem.layouts;
  GradientGroupLayout& group = plan.gradient_group;
  group.query_heads =
      std::lcm(problem.query_heads / problem.key_heads, problem.query_heads / problem.value_heads);
  group.count = problem.query_heads / group.query_heads;
  for (int axis = 0; axis < problem.batch.axes; ++axis) {
    for (const Layout* gradient : {&layouts.grad_q, &layouts.grad_k, &layouts.grad_v}) {
      group.shares_axis[axis] |= gradient->present() && gradient->batch[axis] == 0;
    }
    if (!group.shares_axis[axis]) group.count *= problem.batch.sizes[axis];
  }
}

// The counts that leave the fewest threads idle, given that each part of the keys repacks the
// queries.
void choose_parts(const AttentionProblem& problem, int64_t keys, CpuCopyCosts copies,
                  CpuAttentionPlan& plan) {
  GradientGroupLayout& group = plan.gradient_group;
  const int64_t blocks = own_items(problem, group, problem.layouts.grad_q) *
                         (group.query_heads / plan.folded_heads) * plan.query_blocks;
  const int64_t most = std::min(plan.threads, blocks);
  const auto time_with = [&](int64_t parts, int64_t key_parts) {
    const auto rounds = static_cast<double>(ceil_div(group.count * parts, plan.threads));
    const double repacking = 32.0 * static_cast<double>(key_parts) / static_cast<double>(keys);
    const double waiting = parts > 1 ? 0.1 : 0;  // for the slowest part of each round
    const int64_t more_copies = parts / key_parts - 1;
    return rounds / static_cast<double>(parts) *
           (1 + repacking + waiting + copies.time * static_cast<double>(more_copies));
  };
  for (int64_t key_parts = 1; key_parts <= std::min(most, ceil_div(keys, kCpuTileKeys));
       ++key_parts) {
    for (int64_t count = 1; count <= std::min(most / key_parts, copies.most); ++count) {
      if (time_with(count * key_parts, key_parts) >= time_with(group.parts, group.key_parts))
        continue;
      group.parts = count * key_parts;
      group.key_parts = key_parts;
    }
  }
  // A group in one part is finished by the worker that starts it, which then reuses the sums.
  group.at_once = group.parts == 1 ? std::min(plan.threads, group.count) : group.count;
}

void lay_out_gradient_sums(const AttentionProblem& problem, int64_t key_rows, bool query_errors,
                           bool key_errors, CpuAttentionPlan& plan) {
  const auto& layouts = problem.layouts;
  GradientGroupLayout& group = plan.gradient_group;
  WorkspaceLayout sums;
  const auto reserve = [&](const Layout& gradient, int64_t all_heads, int64_t rows, int64_t pitch,
                           bool errors) {
    const int64_t items = gradient.present() ? own_items(problem, group, gradient) : 0;
    const int64_t heads = group.query_heads / (problem.query_heads / all_heads);
    CpuSumsLayout layout{sums.reserve({items, heads, rows, pitch, wide_bytes(problem)})};
    if (errors) layout.errors = sums.reserve({sums.bytes() - layout.offset}) - layout.offset;
    return layout;
  };
  group.key_rows = key_rows;
  group.grad_q =
      reserve(layouts.grad_q, problem.query_heads, problem.queries, plan.key_pitch, query_errors);
  group.grad_k = reserve(layouts.grad_k, problem.key_heads, key_rows, plan.key_pitch, key_errors);
  group.grad_v =
      reserve(layouts.grad_v, problem.value_heads, key_rows, plan.value_pitch, key_errors);
  group.copy_bytes = sums.bytes() - group.grad_k.offset;
  sums.reserve({group.parts / group.key_parts - 1, group.copy_bytes});
  group.bytes = sums.bytes();
}

void lay_out_workspace(const AttentionProblem& problem, int64_t keys, int64_t sequence_plans,
                       CpuAttentionPlan& plan) {
  plan.scratch = lay_out_scratch(problem, keys, plan);
  WorkspaceLayout workspace;
  workspace.reserve({plan.threads, plan.scratch.bytes});
  plan.split_totals = workspace.reserve({plan.split_bytes});
  if (sequence_plans > 0)
    plan.sequence_plans = workspace.reserve({sequence_plans, sizeof(CpuAttentionPlan)});
  if (problem.pass == Pass::backward) {
    plan.row_terms = workspace.reserve(
        {problem.batch.count(), problem.query_heads, problem.queries, wide_bytes(problem)});
    plan.row_sums = workspace.reserve(
        {problem.batch.count(), problem.query_heads, problem.queries, sizeof(CpuRowSums)});
    plan.group_sums = workspace.reserve({plan.gradient_group.at_once, plan.gradient_group.bytes});
  }
  plan.workspace_bytes = workspace.bytes();
}

CpuAttentionPlan plan_cpu_attention(const AttentionProblem& problem, const CpuInfo& cpu) {
  CpuAttentionPlan plan = start_cpu_plan(problem, cpu);
  if (!problem.has_rows()) return plan;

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
    split_keys(problem, extent, threads, plan);
  } else {
    form_gradient_groups(problem, plan);
    choose_parts(problem, problem.keys, {}, plan);
    const bool errors = plan.blocks / plan.gradient_group.count > kCpuMaxPlainTerms;
    lay_out_gradient_sums(problem, problem.keys, errors, errors, plan);
  }
  lay_out_workspace(problem, problem.keys, by_sequence ? sequences : 0, plan);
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
