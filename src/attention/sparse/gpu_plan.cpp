#include "attention/sparse/gpu_plan.hpp"

#include <string>
#include <utility>

#include "attention/operands.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "attention/sparse/plan.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

using namespace operand;
using Direction = Staging::Direction;
using Problem = SparseAttentionProblem;

struct Family {
  const char* name;
  // Of a staged problem that has rows, keys and entries, on Hopper. Null if it takes every call.
  Objection (*objection)(const Problem&, const GpuTarget&);
  SparseKernels (*plan)(const Problem&, const GpuInfo&, SparseCommonPlan&, WorkspaceLayout&);
  bool scans_mask = false;  // otherwise it reads the mask only at listed keys
};

template <auto kPlan>
SparseKernels plan_with(const Problem& problem, const GpuInfo& gpu, SparseCommonPlan& common,
                        WorkspaceLayout& workspace) {
  return kPlan(problem, gpu, common, workspace);
}

// The first that has no objection runs the pass.
constexpr std::array<Family, std::variant_size_v<SparseKernels>> kFamilies = {
    Family{"sm90 (listed blocks)", blocks_objection, plan_with<plan_blocks>, /*scans_mask=*/true},
    Family{"sm90 (latent)", latent_objection, plan_with<plan_listed_latent>},
    Family{"sm90 (key-major)", key_major_objection, plan_with<plan_key_major>},
    Family{"sm90 (query-major)", query_major_objection, plan_with<plan_query_major>},
    Family{"sm80", nullptr, plan_with<plan_portable_sparse>},
};

Objection hopper_objection(const Problem& problem, const GpuTarget& target) {
  if (const char* const reason = hopper_ruled_out(target)) return Objection(reason);
  if (target.gpu.shared_memory_bytes < hopper_tiles::kHopperSharedBytes)
    return Objection("a block can have ", target.gpu.shared_memory_bytes,
                     " bytes of shared memory");
  if (problem.dense.keys == 0 || problem.lists.entries == 0) return Objection("no key is listed");
  return {};
}

class Planner {
 public:
  Planner(const Problem& problem, const GpuTarget& target, GpuSparsePlan& plan)
      : problem_(problem.dense), target_(target), plan_(plan), staged_(plan.staged.dense) {}

  void plan() {
    // Lists that were expanded over the heads are as good as shared ones.
    if (plan_.staged.lists.indices.head == 0) plan_.staged.lists.heads = 1;
    require_limits();
    staged_.key_features = padded_columns(problem_.key_features, problem_.type());
    staged_.value_features = padded_columns(problem_.value_features, problem_.type());
    if (problem_.has_rows()) {
      stage_rows();
      plan_kernels(choose_family(), plan_.common.emplace());
    } else {
      for (const Operand* gradient : {&kGradQ, &kGradK, &kGradV, &kGradSinks}) zero(*gradient);
    }
    plan_.workspace_bytes = workspace_.bytes();
  }

 private:
  // Those of a dense forward pass hold for both passes.
  void require_limits() {
    constexpr int64_t kMostCount = int64_t{1} << 30;
    const Pass pass = std::exchange(staged_.pass, Pass::forward);
    // Only the backward pass has tiles of all the keys, which may be a pool that many items share.
    if (pass == Pass::forward && problem_.keys <= kMostCount) staged_.keys = 0;
    require_gpu_limits(staged_);
    staged_.keys = problem_.keys;
    require_kernel_takes(Kernel::portable, staged_, target_);
    staged_.pass = pass;
    if (!problem_.has_rows()) return;
    for (const auto& [count, name] :
         {std::pair{list_positions(plan_.staged), "keys"}, {list_rows(plan_.staged), "rows"}}) {
      if (count > kMostCount)
        fail(Fault::unsupported, "a list has ", count, " ", name, "; the limit is 2^30");
    }
  }

  void stage_rows() {
    for (const Operand* input : {&kQ, &kK, &kGradOut}) stage(*input, Direction::in);
    if (problem_.values_in_keys) {
      // The room is kept, as a call that only plans cannot be sure that its values lie there.
      stage_if_needed(staged_.layouts.v, shape_of(kV, problem_), Direction::in, workspace_);
      staged_.layouts.v = staged_.layouts.k;
    } else {
      stage(kV, Direction::in);
    }
    stage(kOut, problem_.pass == Pass::forward ? Direction::out : Direction::in);
    stage(kGradQ, Direction::out);
  }

  const Family& choose_family() {
    size_t index = 0;
    for (; kFamilies.at(index).objection != nullptr; ++index) {
      Objection& found = plan_.declined.at(index);
      found = hopper_objection(plan_.staged, target_);
      if (!found) found = kFamilies.at(index).objection(plan_.staged, target_);
      if (!found) break;
    }
    return kFamilies.at(index);
  }

  void plan_kernels(const Family& family, SparseCommonPlan& common) {
    if (!family.scans_mask) staged_.layouts.mask = {};
    common.dense = plan_common_passes(staged_, target_, workspace_);
    staged_.layouts.mask = problem_.layouts.mask;
    const bool backward = problem_.pass == Pass::backward;
    if (backward) {
      plan_backward_preparation(problem_, target_.gpu, common.dense, workspace_);
      common.dense.head_groups = problem_.query_heads / plan_.staged.group_heads();
    }
    plan_.kernels = family.plan(plan_.staged, target_.gpu, common, workspace_);
    if (!backward) return;
    plan_key_gradient_passes(plan_.staged, target_.gpu, common, workspace_);
    const int64_t groups = common.dense.head_groups;
    stage(kGradK, Direction::out, common.sums_keys ? 1 : groups / problem_.key_heads);
    stage(kGradV, Direction::out, common.sums_keys ? 1 : groups / problem_.value_heads);
  }

  void stage(const Operand& tensor, Direction direction, int64_t parts_per_head = 1) {
    MatrixShape shape = shape_of(tensor, problem_);
    shape.parts_per_head = parts_per_head;
    const Staging staging =
        stage_if_needed(staged_.layouts.*tensor.layout, shape, direction, workspace_);
    if (staging.needed()) plan_.copies.push_back({tensor.name, tensor.data, staging});
  }

  void zero(const Operand& gradient) {
    const Layout& layout = problem_.layouts.*gradient.layout;
    if (!layout.present()) return;
    plan_.copies.push_back(
        {gradient.name, gradient.data, stage_zeros(layout, shape_of(gradient, problem_))});
  }

  const AttentionProblem& problem_;
  const GpuTarget& target_;
  GpuSparsePlan& plan_;
  AttentionProblem& staged_;
  WorkspaceLayout workspace_;
};

}  // namespace

GpuSparsePlan plan_for(const SparseAttentionProblem& problem, const GpuTarget& target) {
  GpuSparsePlan plan(problem);
  Planner(problem, target, plan).plan();
  return plan;
}

std::string describe(const GpuSparsePlan& plan) {
  std::string text = "kernel: none, as there are no scores\n";
  if (plan.common) {
    text = std::visit([](const auto& kernels) { return describe(kernels); }, plan.kernels);
    for (size_t index = 0; plan.declined.at(index); ++index) {
      text +=
          concatenate("declined: ", kFamilies.at(index).name, ": ", plan.declined.at(index), "\n");
    }
    if (plan.common->dense.mask_scan) text += "scan: mask, to skip what it hides\n";
  }
  for (const StagedOperand& operand : plan.copies)
    text += describe_copy(operand.name, operand.staging.reason);
  return text;
}

}  // namespace attentile
