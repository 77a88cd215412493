#include <algorithm>

#include "attention/operands.hpp"
#include "attention/plans/hopper_schedule.hpp"
#include "attention/plans/portable_planner.hpp"
#include "attention/tangent/hopper_tiles.hpp"
#include "attention/tangent/plan.hpp"
#include "attention/tangent/tiles.hpp"

namespace attentile {
namespace {

using namespace operand;
using Side = GpuTangentPlan::Side;
using Direction = Staging::Direction;

void stage(const AttentionProblem& problem, const Operand& tensor, Direction direction, Side& side,
           WorkspaceLayout& workspace) {
  MatrixShape shape = shape_of(tensor, problem);
  shape.whole_vectors = &tensor != &kBias;  // the copy engine takes its rows wherever they end
  const Staging staging =
      stage_if_needed(side.staged.layouts.*tensor.layout, shape, direction, workspace);
  if (staging.needed()) side.copies.push_back({tensor.name, tensor.data, staging});
}

void plan_inputs(const AttentionProblem& problem, const GpuInfo& gpu, const CommonGpuPlan& common,
                 ElementType type, Side& side, WorkspaceLayout& workspace) {
  side.staged.key_features = padded_columns(problem.key_features, type);
  side.staged.value_features = padded_columns(problem.value_features, type);
  for (const Operand* input : {&kQ, &kK, &kV, &kGradOut})
    stage(problem, *input, Direction::in, side, workspace);
  if (type == ElementType::float32)
    side.portable.splits = PortablePlanner(side.staged, gpu, common, workspace).splits();
}

// The place of the Hopper kernel that takes the call, if there is one.
std::optional<size_t> hopper_kernel(const GpuTangentPlan& plan, const GpuTarget& target) {
  const AttentionProblem& primal = plan.primal.staged;
  const Layout& moving_bias = plan.tangent.staged.layouts.bias;
  if (objection(Kernel::hopper, primal, target) ||
      (moving_bias.present() && moving_bias.column == 0)) {
    return {};
  }
  const int needed = primal.softcap > 0 || primal.dropout_p > 0 ? hopper_tiles::kGeneral
                     : modifies_scores(primal)                  ? hopper_tiles::kBiased
                                                                : hopper_tiles::kPlain;
  const auto& list = hopper_tiles::kTangentTiles;
  const auto* const found = std::ranges::find_if(list, [&](const auto& tiles) {
    return primal.most_features() <= tiles.key_features &&
           (tiles.score_features & needed) == needed;
  });
  if (found == list.end()) return {};
  return static_cast<size_t>(found - list.begin());
}

std::string describe_kernel(const GpuTangentPlan& plan) {
  if (plan.hopper) {
    const auto& tiles = hopper_tiles::kTangentTiles.at(static_cast<size_t>(plan.hopper->tiles));
    return concatenate("kernel: cuda sm90 (TMA and wgmma)\ntangent: ",
                       tiles.score_features == hopper_tiles::kPlain ? "plain" : "general",
                       " tier, tiles of ", tiles.queries(), " queries x ", tiles.keys, " keys x ",
                       tiles.key_features, " features; ", plan.hopper->blocks, " blocks\n");
  }
  const PortableLaunch& launch = plan.launch;
  const std::string family =
      concatenate("kernel: cuda sm80 (portable)\n", describe(plan.primal.portable));
  if (plan.of_scores) {
    return concatenate(family, "score tangents: ", launch.blocks(), " blocks of ", launch.kept_rows,
                       " queries\n");
  }
  return family + "tangent: " +
         describe_tiles(portable_tiles::kTangent, launch.tiles, "queries", "keys", launch.blocks());
}

}  // namespace

GpuTangentPlan plan_for(const TangentProblem& problem, const GpuTarget& target) {
  GpuTangentPlan plan;
  plan.of_scores = problem.of_scores();
  AttentionProblem& primal = plan.primal.staged = problem.primal;
  plan.tangent.staged = problem.tangent;
  // These kernels walk the tiles as the forward one does, and only grad_out makes them differ.
  primal.pass = plan.tangent.staged.pass = Pass::forward;
  require_gpu_limits(primal);
  require_kernel_takes(Kernel::portable, primal, target);
  if (!primal.has_rows() || (plan.of_scores && primal.keys == 0)) return plan;

  WorkspaceLayout workspace;
  CommonGpuPlan& common = plan.common.emplace(plan_common_passes(primal, target, workspace));
  if (plan.of_scores) primal.pass = Pass::backward;
  plan_inputs(problem.primal, target.gpu, common, primal.type(), plan.primal, workspace);
  plan_inputs(problem.tangent, target.gpu, common, primal.type(), plan.tangent, workspace);
  const PortablePlanner planner(primal, target.gpu, common, workspace);
  if (plan.of_scores) {
    plan.launch = planner.query_major(portable_tiles::kScoreTangents, primal.keys);
  } else {
    stage(problem.primal, kOut, Direction::in, plan.primal, workspace);
    stage(problem.tangent, kOut, Direction::out, plan.tangent, workspace);
    if (const std::optional<size_t> index = hopper_kernel(plan, target)) {
      stage(problem.primal, kBias, Direction::in, plan.primal, workspace);
      stage(problem.tangent, kBias, Direction::in, plan.tangent, workspace);
      plan.hopper = schedule_query_tiles(primal, target.gpu, common, workspace, *index,
                                         hopper_tiles::kTangentTiles.at(*index).queries());
      plan.centres_offset =
          workspace.reserve({common.items, primal.query_heads, primal.queries, sizeof(float)});
    } else {
      plan.launch = planner.query_major(portable_tiles::kTangent, primal.value_features);
    }
  }
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const GpuTangentPlan& plan) {
  if (!plan.common) return "kernel: none, as there are no scores\n";
  std::string text = describe_kernel(plan);
  for (const StagedOperand& copy : plan.primal.copies)
    text += describe_copy(copy.name, copy.staging.reason);
  for (const StagedOperand& copy : plan.tangent.copies)
    text += describe_copy(concatenate("the tangent of ", copy.name).c_str(), copy.staging.reason);
  return text;
}

}  // namespace attentile
