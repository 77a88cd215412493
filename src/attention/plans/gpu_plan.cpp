#include "attention/plans/gpu_plan.hpp"

#include "attention/operands.hpp"
#include "base/failure.hpp"
#include "base/planning.hpp"

namespace attentile {
namespace {

using namespace operand;
using Direction = Staging::Direction;

class Planner {
 public:
  Planner(const AttentionProblem& problem, const GpuTarget& target, GpuAttentionPlan& plan)
      : problem_(problem), target_(target), plan_(plan) {}

  void plan() {
    plan_.staged.key_features = padded_columns(problem_.key_features, problem_.type());
    plan_.staged.value_features = padded_columns(problem_.value_features, problem_.type());
    if (problem_.has_rows() && (!packed() || problem_.packed_sequences > 0)) {
      CommonGpuPlan& common =
          plan_.common.emplace(plan_common_passes(problem_, target_, workspace_));
      const bool unfused = takes_unfused_kernels(problem_, target_);
      if (takes_short_kernels(problem_, target_)) {
        plan_.short_rows = plan_short_attention(plan_.staged, target_.gpu, common, workspace_);
      } else if (problem_.pass == Pass::backward && !unfused) {
        plan_backward_preparation(problem_, target_.gpu, common, workspace_);
      }
      if (unfused) {
        plan_unfused(common);
      } else if (problem_.pass == Pass::forward) {
        plan_forward(common);
      } else if (problem_.keys > 0) {
        plan_backward(common);
      } else {
        zero_score_gradients();
        // Any query gives the sinks a gradient.
        for (const Operand* input : {&kOut, &kGradOut}) stage(*input, Direction::in);
      }
    } else {
      zero_score_gradients();
      zero(kGradSinks, kGradSinks.name);
    }
    zero(kZeroGradBias, kGradBias.name);
    plan_.workspace_bytes = workspace_.bytes();
  }

 private:
  bool packed() const { return problem_.query_layout == QueryLayout::packed; }

  void plan_forward(CommonGpuPlan& common) {
    AttentionLayouts& layouts = plan_.staged.layouts;
    if (layouts.weights.present() && !layouts.row_stats.present()) {
      layouts.row_stats = {.type = ElementType::float32,
                           .alignment = kVectorBytes,
                           .head = 2 * problem_.queries,
                           .row = 2,
                           .column = 1};
      layouts.row_stats.batch[common.batch_axis] = problem_.query_heads * layouts.row_stats.head;
      plan_.row_stats_offset = workspace_.reserve(
          {common.items, problem_.query_heads, problem_.queries, 2, sizeof(float)});
    }
    for (const Operand* input : {&kQ, &kK, &kV}) stage(*input, Direction::in);
    stage(kOut, Direction::out);
    choose_family(common);
  }

  void plan_backward(CommonGpuPlan& common) {
    for (const Operand* input : {&kQ, &kK, &kV, &kOut, &kGradOut}) stage(*input, Direction::in);
    stage(kGradQ, Direction::out);
    const auto& short_rows = plan_.short_rows;
    const int64_t parts =
        short_rows ? int64_t{short_rows->head_groups} * short_rows->splits : common.head_groups;
    stage(kGradK, Direction::out, parts / problem_.key_heads);
    stage(kGradV, Direction::out, parts / problem_.value_heads);
    choose_family(common);
  }

  void plan_unfused(const CommonGpuPlan& common) {
    const UnfusedPlan& unfused = plan_.unfused.emplace(
        plan_unfused_attention(plan_.staged, common.items, target_.gpu, workspace_));
    for (const Operand* input : {&kQ, &kK, &kV, &kGradOut}) stage(*input, Direction::in);
    if (problem_.pass == Pass::forward) return stage(kOut, Direction::out, unfused.out.splits);
    if (problem_.partial_rows) stage(kOut, Direction::in);
    stage(kGradQ, Direction::out, unfused.grad_q.splits);
    stage(kGradK, Direction::out, unfused.groups / problem_.key_heads * unfused.grad_k.splits);
    stage(kGradV, Direction::out, unfused.groups / problem_.value_heads * unfused.grad_v.splits);
  }

  void zero_score_gradients() {
    for (const Operand* gradient : {&kGradQ, &kGradK, &kGradV, &kGradBias, &kGradSlopes}) {
      zero(*gradient, gradient->name);
    }
  }

  void choose_family(CommonGpuPlan& common) {
    const GpuInfo& gpu = target_.gpu;
    if (plan_.short_rows) {
      stage(kBias, Direction::in);
      if (problem_.layouts.weights.present() && problem_.pass == Pass::forward)
        plan_.portable = plan_portable_score_results(plan_.staged, gpu, common, workspace_);
      return;
    }
    plan_.hopper_declined = objection(Kernel::hopper, problem_, target_);
    if (!plan_.hopper_declined) {
      stage(kBias, Direction::in);
      plan_.hopper = plan_hopper_attention(plan_.staged, gpu, common, workspace_);
      if (plan_.hopper->bias_gradient) return stage_parts(*plan_.hopper->bias_gradient);
      plan_.portable = plan_portable_score_results(plan_.staged, gpu, common, workspace_);
      return;
    }
    if (target_.forced_family == "sm90") {
      fail(Fault::unsupported, "ATTENTILE_KERNEL is sm90, which declines: ", plan_.hopper_declined);
    }
    require_kernel_takes(Kernel::portable, problem_, target_);
    plan_.portable = plan_portable_attention(plan_.staged, gpu, common, workspace_);
  }

  // The kernel sums along the axes that broadcast, so only its parts are left to add.
  void stage_parts(const HopperBiasGradientLaunch& launch) {
    if (launch.parts == 1) return;
    MatrixShape shape = shape_of(kGradBias, problem_);
    if (launch.owned.items == 1) shape.batch = {};
    shape.heads = launch.owned.heads / launch.parts;
    shape.parts_per_head = launch.parts;
    stage(kGradBias, Direction::out, shape);
  }

  void stage(const Operand& tensor, Direction direction, int64_t parts_per_head = 1) {
    MatrixShape shape = shape_of(tensor, problem_);
    shape.parts_per_head = parts_per_head;
    // The copy engine reads the bias too, but its rows may end anywhere.
    shape.whole_vectors = &tensor != &kBias || plan_.short_rows;
    stage(tensor, direction, shape);
  }

  void stage(const Operand& tensor, Direction direction, const MatrixShape& shape) {
    const Staging staging =
        stage_if_needed(plan_.staged.layouts.*tensor.layout, shape, direction, workspace_);
    if (staging.needed()) plan_.copies.push_back({tensor.name, tensor.data, staging});
  }

  void zero(const Operand& gradient, const char* name) {
    const Layout& layout = problem_.layouts.*gradient.layout;
    if (!layout.present()) return;
    MatrixShape shape = shape_of(gradient, problem_);
    if (packed()) shape.batch.sizes[0] = problem_.packed_sequences;
    plan_.copies.push_back({name, gradient.data, stage_zeros(layout, shape)});
  }

  const AttentionProblem& problem_;
  const GpuTarget& target_;
  GpuAttentionPlan& plan_;
  WorkspaceLayout workspace_;
};

}  // namespace

bool takes_short_kernels(const AttentionProblem& problem, const GpuTarget& target) {
  if (!target.forced_family.empty() || problem.keys == 0) return false;
  const bool invariant = problem.batch_invariant && problem.pass == Pass::forward;
  // Among packed sequences, the longest would decide for all.
  if (invariant && problem.packed_sequences > 0) return false;
  if (invariant && !has_narrow_strides(problem) && has_short_rows(problem)) {
    fail(Fault::unsupported, "batch_invariant is set for ", problem.keys,
         " keys, and a stride is negative or past 32 bits; expected 0 to 2^32 - 1");
  }
  return !objection(Kernel::hopper_short, problem, target) && short_is_faster(problem, target.gpu);
}

GpuAttentionPlan plan_gpu_attention(const AttentionProblem& problem, const GpuTarget& target) {
  GpuAttentionPlan plan(problem);
  Planner(problem, target, plan).plan();
  return plan;
}

bool takes_unfused_kernels(const AttentionProblem& problem, const GpuTarget& target) {
  const bool forced = target.forced_family == "unfused";
  // How they split their sums depends on the batch.
  if (problem.keys == 0 || (problem.batch_invariant && problem.pass == Pass::forward) ||
      !(forced || (target.forced_family.empty() && unfused_is_faster(problem, target.gpu))))
    return false;
  const Objection found = objection(Kernel::unfused, problem, target);
  if (found && forced)
    fail(Fault::unsupported, "ATTENTILE_KERNEL is unfused, which declines: ", found);
  return !found && !takes_short_kernels(problem, target);
}

std::string describe(const GpuAttentionPlan& plan) {
  std::string text = "kernel: none, as there are no scores\n";
  if (plan.hopper || plan.short_rows) {
    text = plan.hopper ? describe(*plan.hopper) : describe(*plan.short_rows);
    if (plan.portable) text += describe(*plan.portable);
  } else if (plan.portable) {
    text = concatenate("kernel: cuda sm80 (portable)\n", describe(*plan.portable),
                       "declined: sm90: ", plan.hopper_declined, "\n");
  }
  if (plan.unfused) text = describe(*plan.unfused);
  if (plan.common && plan.common->mask_scan) text += "scan: mask, to skip what it hides\n";
  if (plan.common && plan.common->bias_scan) text += "scan: bias, to skip where it is -inf or 0\n";
  for (const StagedOperand& operand : plan.copies) {
    text += describe_copy(operand.name, operand.staging.reason);
  }
  return text;
}

}  // namespace attentile
