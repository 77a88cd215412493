#include "attention/plans/gpu_plan.hpp"

#include "base/failure.hpp"

namespace attentile {
namespace {

using Direction = Staging::Direction;
using Layouts = AttentionOperands<Layout>;

struct Operand {
  const char* name;
  Layout Layouts::*layout;
  void* AttentionData::*data;
  MatrixShape shape;
};

// The matrices of a call.
struct Operands {
  Operand q, k, v, out, bias, grad_out, grad_q, grad_k, grad_v, grad_bias, grad_sinks;
  Operand grad_alibi_slopes{"the gradient of alibi_slopes", &Layouts::grad_alibi_slopes,
                            &AttentionData::grad_alibi_slopes, bias.shape};
  Operand zero_grad_bias{grad_bias.name, &Layouts::zero_grad_bias, &AttentionData::zero_grad_bias,
                         bias.shape};

  explicit Operands(const AttentionProblem& p)
      : q{"q", &Layouts::q, &AttentionData::q, {p.batch, p.query_heads, p.queries, p.key_features}},
        k{"k", &Layouts::k, &AttentionData::k, {p.batch, p.key_heads, p.keys, p.key_features}},
        v{"v", &Layouts::v, &AttentionData::v, {p.batch, p.value_heads, p.keys, p.value_features}},
        out{"out",
            &Layouts::out,
            &AttentionData::out,
            {p.batch, p.query_heads, p.queries, p.value_features}},
        bias{"bias",
             &Layouts::bias,
             &AttentionData::bias,
             {p.batch, p.query_heads, p.queries, p.keys}},
        grad_out{"the gradient of out", &Layouts::grad_out, &AttentionData::grad_out, out.shape},
        grad_q{"the gradient of q", &Layouts::grad_q, &AttentionData::grad_q, q.shape},
        grad_k{"the gradient of k", &Layouts::grad_k, &AttentionData::grad_k, k.shape},
        grad_v{"the gradient of v", &Layouts::grad_v, &AttentionData::grad_v, v.shape},
        grad_bias{"the gradient of bias", &Layouts::grad_bias, &AttentionData::grad_bias,
                  bias.shape},
        grad_sinks{"the gradient of sinks",
                   &Layouts::grad_sinks,
                   &AttentionData::grad_sinks,
                   {p.batch, p.query_heads, 1, 1}} {}
};

class Planner {
 public:
  Planner(const AttentionProblem& problem, const GpuInfo& gpu, std::string_view forced_family)
      : problem_(problem), gpu_(gpu), forced_family_(forced_family), operands_(problem) {}

  GpuAttentionPlan plan() {
    plan_.given = plan_.staged = problem_;
    plan_.staged.key_features = padded_columns(problem_.key_features, problem_.type());
    plan_.staged.value_features = padded_columns(problem_.value_features, problem_.type());
    const bool has_queries =
        problem_.batch.count() > 0 && problem_.query_heads > 0 && problem_.queries > 0;
    if (has_queries) plan_.common = plan_common_passes(problem_, gpu_, workspace_);
    if (plan_.common && forced_family_ == "sm80") plan_.common->hopper = false;
    if (problem_.pass == Pass::forward) {
      if (has_queries) plan_forward();
    } else if (has_queries && problem_.keys > 0) {
      plan_backward();
    } else {
      plan_empty_backward();
    }
    zero(operands_.zero_grad_bias);
    plan_.workspace_bytes = workspace_.bytes();
    return std::move(plan_);
  }

 private:
  void plan_forward() {
    Layouts& layouts = plan_.staged.layouts;
    if (layouts.weights.present() && !layouts.row_stats.present()) {
      layouts.row_stats = {.type = ElementType::float32,
                           .alignment = kVectorBytes,
                           .head = 2 * problem_.queries,
                           .row = 2,
                           .column = 1};
      layouts.row_stats.batch[plan_.common->batch_axis] =
          problem_.query_heads * layouts.row_stats.head;
      plan_.row_stats_offset = workspace_.reserve(
          {plan_.common->items, problem_.query_heads, problem_.queries, 2, sizeof(float)});
    }
    for (const Operand* input : {&operands_.q, &operands_.k, &operands_.v})
      stage(*input, Direction::in);
    stage(operands_.out, Direction::out);
    choose_family();
  }

  void plan_backward() {
    for (const Operand* input :
         {&operands_.q, &operands_.k, &operands_.v, &operands_.out, &operands_.grad_out}) {
      stage(*input, Direction::in);
    }
    stage(operands_.grad_q, Direction::out);
    for (Operand* gradient : {&operands_.grad_k, &operands_.grad_v}) {
      gradient->shape.parts_per_head = plan_.common->head_groups / gradient->shape.heads;
      stage(*gradient, Direction::out);
    }
    choose_family();
  }

  // With no score there is no gradient, but for the sinks', which any query gives them.
  void plan_empty_backward() {
    for (const Operand* gradient : {&operands_.grad_q, &operands_.grad_k, &operands_.grad_v,
                                    &operands_.grad_bias, &operands_.grad_alibi_slopes}) {
      zero(*gradient);
    }
    if (!plan_.common) return zero(operands_.grad_sinks);
    stage(operands_.out, Direction::in);
    stage(operands_.grad_out, Direction::in);
  }

  void choose_family() {
    plan_.hopper_declined =
        forced_family_ == "sm80" ? "ATTENTILE_KERNEL is sm80" : hopper_objection(problem_, gpu_);
    if (!plan_.hopper_declined.empty()) return choose_portable_family();
    // The copy engine reads the bias too, but its rows may end anywhere.
    operands_.bias.shape.whole_vectors = false;
    stage(operands_.bias, Direction::in);
    plan_.hopper = plan_hopper_attention(plan_.staged, gpu_, *plan_.common, workspace_);
    if (plan_.hopper->bias_gradient) return;
    plan_.portable = plan_portable_score_results(plan_.staged, gpu_, *plan_.common, workspace_);
  }

  void choose_portable_family() {
    if (forced_family_ == "sm90") {
      fail(Fault::unsupported, "ATTENTILE_KERNEL is sm90, which declines: ", plan_.hopper_declined);
    }
    if (const std::string objection = portable_objection(gpu_); !objection.empty()) {
      fail(Fault::unsupported, "no GPU kernel takes this call: ", objection);
    }
    plan_.portable = plan_portable_attention(plan_.staged, gpu_, forced_family_ == "sm80",
                                             *plan_.common, workspace_);
  }

  void stage(const Operand& operand, Direction direction) {
    const Staging staging =
        stage_if_needed(plan_.staged.layouts.*operand.layout, operand.shape, direction, workspace_);
    if (staging.needed()) plan_.copies.push_back({operand.name, operand.data, staging});
  }

  void zero(const Operand& operand) {
    const Layout& layout = problem_.layouts.*operand.layout;
    if (layout.present())
      plan_.copies.push_back({operand.name, operand.data, stage_zeros(layout, operand.shape)});
  }

  const AttentionProblem& problem_;
  const GpuInfo& gpu_;
  std::string_view forced_family_;
  Operands operands_;
  WorkspaceLayout workspace_;
  GpuAttentionPlan plan_;
};

}  // namespace

GpuAttentionPlan plan_gpu_attention(const AttentionProblem& problem, const GpuInfo& gpu,
                                    std::string_view forced_family) {
  if (const std::string limit = gpu_limit_passed(problem); !limit.empty()) {
    fail(Fault::unsupported, "no GPU kernel takes this call: ", limit);
  }
  return Planner(problem, gpu, forced_family).plan();
}

std::string describe(const GpuAttentionPlan& plan) {
  std::string text = "kernel: none, as there are no scores\n";
  if (plan.hopper) {
    text = describe(*plan.hopper) + (plan.portable ? describe(*plan.portable) : "");
  } else if (plan.portable) {
    text = concatenate("kernel: cuda sm80 (portable)\n", describe(*plan.portable),
                       "declined: sm90: ", plan.hopper_declined, "\n");
  }
  if (plan.common && plan.common->mask_scan) text += "scan: mask, to skip what it hides\n";
  if (plan.common && plan.common->bias_scan) text += "scan: bias, to skip where it is -inf or 0\n";
  for (const StagedOperand& operand : plan.copies) {
    text += concatenate("copy: ", operand.name, " goes through the workspace, because ",
                        operand.staging.reason, "\n");
  }
  return text;
}

}  // namespace attentile
