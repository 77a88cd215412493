#include "delta/gpu_plan.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "delta/gpu_tiles.hpp"
#include "delta/plan.hpp"

namespace attentile {
namespace {

using Layouts = DeltaOperands<Layout>;
using Direction = Staging::Direction;

// Up to this many tokens cost a sequence less one by one than as a chunk.
constexpr int kFewTokens = 8;

// The chunked kernels' launches take as long as this many tokens, one after another.
constexpr int64_t kTokensOfLaunches = 32;

// Without a table, every block of a token kernel looks for bad offsets itself.
constexpr int64_t kMostSequencesWithoutTable = 2048;

const char* objection_to_chunks(const DeltaProblem& problem, const GpuTarget& target) {
  if (target.decode_asked) return "ATTENTILE_KERNEL is decode";
  if (problem.tokens == 0 || problem.sequences == 0 || problem.value_heads == 0) {
    return "the call is empty";
  }
  if (problem.backward) {
    // Every token then rewrites the whole state, so the terms of a decay's gradient cancel.
    const bool cancels =
        problem.corrects && problem.key_features == 1 && problem.type() == ElementType::bfloat16;
    return cancels ? "keys of one feature need more precision than bfloat16's" : nullptr;
  }
  const bool one_wave = delta::token_tasks(problem) <= 2 * int64_t{target.gpu.multiprocessors};
  int64_t most = one_wave && target.forced_family.empty() ? kTokensOfLaunches : kFewTokens;
  // Even if one sequence has them all, they take little longer than moving the others' states.
  if (problem.packed()) most += problem.indexed() ? 4 * problem.sequences : problem.sequences;
  return problem.tokens <= most ? "the sequences have few tokens" : nullptr;
}

const char* objection_of_hopper(const DeltaProblem& problem, const GpuTarget& target) {
  if (const char* reason = hopper_ruled_out(target)) return reason;
  if (problem.backward) return hopper_backward_objection(problem);
  return hopper_forward_objection(problem);
}

void choose_family(GpuDeltaPlan& plan, const GpuTarget& target) {
  plan.hopper_objection = objection_of_hopper(plan.problem, target);
  // As in its other calls, linear attention takes what there is.
  if (plan.hopper_objection != nullptr && target.forced_family == "sm90" && plan.problem.corrects) {
    fail(Fault::unsupported, "ATTENTILE_KERNEL is sm90, which declines: ", plan.hopper_objection);
  }
}

void plan_chunks(GpuDeltaPlan& plan, const GpuInfo& gpu, WorkspaceLayout& workspace) {
  if (plan.hopper_objection != nullptr) {
    plan.chunked = plan_portable_delta(plan.problem, gpu, workspace);
  } else if (plan.problem.backward) {
    plan.chunked = plan_hopper_backward(plan.problem, gpu, workspace);
  } else {
    plan.chunked = plan_hopper_forward(plan.problem, gpu, workspace);
  }
}

std::string describe(std::monostate /*no_chunks*/) { return {}; }

bool is_summed(const Layout& gradient, const BatchShape& batch) {
  for (int axis = 0; axis < batch.axes; ++axis) {
    if (batch.sizes[axis] != 1 && gradient.batch[axis] == 0) return true;
  }
  return false;
}

class Stager {
 public:
  Stager(GpuDeltaPlan& plan, WorkspaceLayout& workspace)
      : plan_(plan), problem_(plan.problem), workspace_(workspace) {}

  void stage_all() {
    const int64_t keys = problem_.key_heads;
    const int64_t values = problem_.value_heads;
    const MatrixShape like_k{problem_.batch, keys, problem_.tokens, problem_.key_features};
    const MatrixShape like_v{problem_.batch, values, problem_.tokens, problem_.value_features};
    const MatrixShape like_decay{problem_.batch, values, problem_.tokens, problem_.key_features};
#define ATTENTILE_OPERAND(name) &Layouts::name, &DeltaData::name
    if (plan_.has_chunks()) {
      stage("q", ATTENTILE_OPERAND(q), like_k, Direction::in);
      stage("k", ATTENTILE_OPERAND(k), like_k, Direction::in);
      stage("v", ATTENTILE_OPERAND(v), like_v, Direction::in);
      stage("feature_log_decay", ATTENTILE_OPERAND(feature_log_decay), like_decay, Direction::in);
      stage("the gradient of out", ATTENTILE_OPERAND(grad_out), like_v, Direction::in);
      if (!problem_.backward) stage("out", ATTENTILE_OPERAND(out), like_v, Direction::out);
    }
    if (!problem_.backward) return;
    MatrixShape key_parts = like_k;
    key_parts.parts_per_head = plan_.key_parts;
    stage_gradient("the gradient of q", ATTENTILE_OPERAND(grad_q), key_parts);
    stage_gradient("the gradient of k", ATTENTILE_OPERAND(grad_k), key_parts);
    stage_gradient("the gradient of v", ATTENTILE_OPERAND(grad_v), like_v);
    stage_gradient("the gradient of feature_log_decay", ATTENTILE_OPERAND(grad_feature_log_decay),
                   like_decay);
    stage_gate("the gradient of beta", ATTENTILE_OPERAND(grad_beta));
    stage_gate("the gradient of log_decay", ATTENTILE_OPERAND(grad_log_decay));
    BatchShape states = problem_.batch;
    if (problem_.packed()) states.sizes[0] = problem_.sequences;
    if (is_summed(problem_.layouts.grad_initial_state, states)) {
      stage("the gradient of initial_state", ATTENTILE_OPERAND(grad_initial_state),
            {states, values, problem_.key_features, problem_.value_features}, Direction::out);
    }
#undef ATTENTILE_OPERAND
  }

 private:
  void keep(const char* name, void* DeltaData::*data, const Staging& staging) {
    if (staging.needed()) plan_.copies[copies_++] = {name, data, staging};
  }

  void stage(const char* name, Layout Layouts::*layout, void* DeltaData::*data,
             const MatrixShape& shape, Direction direction) {
    keep(name, data, stage_if_needed(problem_.layouts.*layout, shape, direction, workspace_));
  }

  // The token kernels take any strides.
  void stage_gradient(const char* name, Layout Layouts::*layout, void* DeltaData::*data,
                      const MatrixShape& shape) {
    const Layout& gradient = problem_.layouts.*layout;
    if (gradient.present() && problem_.value_heads == 0) {
      keep(name, data, stage_zeros(gradient, shape));
    } else if (plan_.has_chunks() || is_summed(gradient, shape.batch)) {
      stage(name, layout, data, shape, Direction::out);
    }
  }

  // As one matrix of heads by tokens.
  void stage_gate(const char* name, Layout Layouts::*layout, void* DeltaData::*data) {
    Layout& gate = problem_.layouts.*layout;
    if (!is_summed(gate, problem_.batch)) return;
    gate.column = std::exchange(gate.row, std::exchange(gate.head, 0));
    stage(name, layout, data, {problem_.batch, 1, problem_.value_heads, problem_.tokens},
          Direction::out);
    gate.head = std::exchange(gate.row, std::exchange(gate.column, 0));
  }

  GpuDeltaPlan& plan_;
  DeltaProblem& problem_;
  WorkspaceLayout& workspace_;
  size_t copies_ = 0;
};

// Kernels take the longest batch axis, and the host loops over any others.
void keep_one_batch_axis(GpuDeltaPlan& plan) {
  DeltaProblem& problem = plan.problem;
  BatchShape& outer = plan.outer = problem.batch;
  if (outer.axes > 1 && !problem.packed()) {
    const auto axis = std::max_element(outer.sizes, outer.sizes + outer.axes) - outer.sizes;
    std::swap(outer.sizes[0], outer.sizes[axis]);
    for_each_delta_operand(
        [&](const char*, Layout& layout) { std::swap(layout.batch[0], layout.batch[axis]); },
        problem.layouts);
    problem.sequences = outer.sizes[0];
  }
  problem.batch = {};
  problem.batch.sizes[0] = std::exchange(outer.sizes[0], 1);
}

void require_few_tasks(const DeltaProblem& problem) {
  const double chunks = work_of(delta::chunk_bound(problem), problem.value_heads);
  const double tasks = std::max(chunks, work_of(delta::token_tasks(problem)));
  if (tasks <= std::numeric_limits<int32_t>::max()) return;
  fail(Fault::unsupported, "the call has ", tasks,
       " pieces of work (sequences times heads times tiles); the limit is 2^31 - 1");
}

void plan_table(GpuDeltaPlan& plan, WorkspaceLayout& workspace) {
  const DeltaProblem& problem = plan.problem;
  const bool needed = plan.has_chunks()
                          ? problem.packed() || problem.indexed()
                          : problem.packed() && problem.sequences > kMostSequencesWithoutTable;
  if (!needed) return;
  ChunkTablePlan& table = plan.table.emplace();
  table.first_chunks_offset = workspace.reserve({problem.sequences + 1, 4});
  table.good_sequences_offset = workspace.reserve({4});
  if (!plan.has_chunks()) {
    table.few_tokens = std::numeric_limits<int>::max();
    return;
  }
  table.chunks_offset = workspace.reserve({delta::chunk_bound(problem), 16});
  table.few_tokens = problem.backward ? 0 : kFewTokens;
}

}  // namespace

GpuDeltaPlan plan_for(const DeltaProblem& problem, const GpuTarget& target) {
  require_gpu_takes(target, "q", problem.type());
  GpuDeltaPlan plan;
  plan.problem = problem;
  WorkspaceLayout workspace;
  if (LinearStandIns::needed_by(problem)) plan.linear.emplace(plan.problem, workspace);
  plan.chunks_objection = objection_to_chunks(plan.problem, target);
  if (plan.has_chunks()) choose_family(plan, target);
  Stager(plan, workspace).stage_all();
  keep_one_batch_axis(plan);
  const DeltaProblem& launched = plan.problem;
  require_few_tasks(launched);
  plan_table(plan, workspace);
  if (plan.has_chunks()) {
    plan.flags_offset =
        workspace.reserve({delta::kCounters + launched.sequences * launched.value_heads, 4});
    if (launched.indexed()) {
      plan.backup_offset = workspace.reserve({launched.sequences, launched.value_heads,
                                              launched.key_features, launched.value_features, 4});
    }
  }

  WorkspaceLayout token_scratch = workspace;
  if (plan.has_chunks()) plan_chunks(plan, target.gpu, workspace);
  // The token kernels run last, so they can reuse the chunked kernels' scratch memory.
  const int64_t spare_bytes = workspace.bytes() - token_scratch.bytes();
  plan.tokens = launched.backward
                    ? plan_token_backward(launched, target.gpu, spare_bytes, token_scratch)
                    : plan_token_forward(launched, target.gpu, plan.has_chunks());
  plan.workspace_bytes = larger(workspace.bytes(), token_scratch.bytes());
  return plan;
}

std::string describe(const GpuDeltaPlan& plan) {
  std::string text;
  if (plan.has_chunks()) {
    text = describe_gpu_family(plan.hopper_objection);
  } else {
    text = concatenate("kernel: decode\ndeclined: sm90 and sm80, because ", plan.chunks_objection,
                       "\n");
  }
  text += std::visit([](const auto& family) { return describe(family); }, plan.chunked);
  if (plan.linear) {
    for_each_delta_operand(
        [&](const char* name, const Layout& stand_in) {
          if (stand_in.present()) text += describe_copy(name, "an option changes it");
        },
        plan.linear->layouts);
  }
  for (const auto& copy : plan.copies) {
    if (copy) text += describe_copy(copy->name, copy->staging.reason);
  }
  if (plan.outer.count() > 1) {
    text += concatenate("launches: the batch axes do not merge, so every kernel runs ",
                        plan.outer.count(), " times\n");
  }
  return text;
}

}  // namespace attentile
