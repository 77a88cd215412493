#include "delta/hopper_forward_plan.hpp"

#include <algorithm>
#include <climits>

#include "base/failure.hpp"

namespace attentile {
namespace {

using Plan = HopperForwardPlan;
using Prepared = Plan::Prepared;

constexpr int64_t kMostSteps = int64_t{1} << 30;

int64_t slices_of(const DeltaProblem& problem) {
  return ceil_div<int64_t>(problem.value_features, Plan::kSliceColumns);
}

// The chunks of a sequence. Only the device knows the lengths of packed ones.
int64_t mean_chunks(const DeltaProblem& problem) {
  const int64_t sharing = problem.packed() ? problem.sequences : 1;
  return ceil_div(problem.tokens, sharing * delta::kChunkTokens);
}

// In nanoseconds, from times that were measured for 128 features. The arrays are by slices.
double estimated_time(const DeltaProblem& problem, int blocks, Prepared prepared, int slices) {
  constexpr double kFusedStep = 3300;
  constexpr double kNarrowFusedStep = 2300;  // when three groups weigh
  constexpr double kLonePreparedStep[] = {1000, 1550};
  constexpr double kCrowdedPreparedStep[] = {1800, 3000};  // between an H200's and an H100's
  constexpr double kPreparing = 2000;
  constexpr double kLaunch = 3000;
  const auto chunks = static_cast<double>(mean_chunks(problem));
  const double heads = static_cast<double>(problem.sequences * problem.value_heads) / blocks;
  const double tracks = heads * static_cast<double>(ceil_div<int64_t>(slices_of(problem), slices));
  if (prepared == Prepared::nothing) {
    const bool narrow = problem.key_features <= 64 && slices == 1;
    return chunks * std::max(1.0, tracks) * (narrow ? kNarrowFusedStep : kFusedStep);
  }
  const double step =
      std::max(kLonePreparedStep[slices - 1], tracks * kCrowdedPreparedStep[slices - 1]);
  return kLaunch + chunks * (heads * kPreparing + step);
}

void choose_form(Plan& plan, const DeltaProblem& problem, int blocks) {
  const bool per_feature = problem.layouts.feature_log_decay.present();
  double best = 0;
  for (const Prepared prepared :
       {Prepared::nothing, Prepared::weights, Prepared::weights_and_rows}) {
    if (per_feature != (prepared == Prepared::weights_and_rows)) continue;
    for (int slices = 1; slices <= std::min<int64_t>(2, slices_of(problem)); ++slices) {
      const double time = estimated_time(problem, blocks, prepared, slices);
      if (plan.slices != 0 && time >= best) continue;
      best = time;
      plan.prepared = prepared;
      plan.slices = slices;
    }
  }
}

// Blocks that read the same keys at the same time find them in the L2 cache.
int team_for(int64_t tracks_of_same_keys, int blocks) {
  for (const int team : {4, 3, 2}) {
    if (tracks_of_same_keys % team == 0 && blocks % team == 0) return team;
  }
  return 1;
}

void share_out_steps(Plan& plan, const DeltaProblem& problem, int blocks) {
  const int64_t sharing_heads = plan.prepared == Prepared::weights_and_rows ? 1 : problem.group();
  plan.team = team_for(sharing_heads * plan.tracks_per_head, blocks);
  const int64_t teams = blocks / plan.team;
  const int64_t per_sequence = problem.value_heads * plan.tracks_per_head / plan.team;
  const int64_t steps = delta::chunk_bound(problem) * per_sequence;
  const int64_t even_share = ceil_div(steps, teams);
  int64_t least = mean_chunks(problem);
  if (!problem.packed()) {
    // Whole tracks need no state handed over, which takes about as long as this many steps.
    constexpr int64_t kHandOverSteps = 2;
    const int64_t whole_tracks = round_up(even_share, least);
    if (whole_tracks <= even_share + kHandOverSteps) least = whole_tracks;
  }
  plan.least_steps = static_cast<int>(least);
  plan.most_steps = static_cast<int>(std::max(least, even_share));
  plan.blocks = static_cast<int>(std::min(teams, ceil_div(steps, least))) * plan.team;
}

}  // namespace

const char* hopper_forward_objection(const DeltaProblem& problem) {
  if (problem.type() == ElementType::float32) return "it takes only 16-bit types";
  if (problem.key_features > Plan::kMostFeatures) return "it takes at most 128 features of q and k";
  if (problem.slots > INT_MAX) return "the pool has too many states";
  const int64_t slices = problem.value_heads * slices_of(problem);
  if (delta::chunk_bound(problem) > kMostSteps / slices) return "the call has too many chunks";
  return nullptr;
}

HopperForwardPlan plan_hopper_forward(const DeltaProblem& problem, const GpuInfo& gpu,
                                      WorkspaceLayout& workspace) {
  // Each block has a counter, and one more hands out the blocks' numbers.
  const int blocks = std::min(gpu.multiprocessors, delta::kCounters - 1);
  Plan plan;
  plan.tile_features = problem.key_features > 64 ? 128 : 64;
  choose_form(plan, problem, blocks);
  plan.tracks_per_head = static_cast<int>(ceil_div<int64_t>(slices_of(problem), plan.slices));
  share_out_steps(plan, problem, blocks);
  plan.itineraries = workspace.reserve({plan.blocks, plan.most_steps, Plan::kStepBytes});
  plan.handed_states = workspace.reserve(
      {plan.blocks, plan.slices, plan.tile_features, Plan::kSliceColumns, sizeof(float)});
  if (plan.prepared != Prepared::nothing) {
    const bool has_rows = plan.prepared == Prepared::weights_and_rows;
    const int64_t bytes = Plan::weight_bytes(plan.tile_features) +
                          (has_rows ? Plan::row_bytes(plan.tile_features) : 0);
    plan.prepared_chunks =
        workspace.reserve({delta::chunk_bound(problem), problem.value_heads, bytes});
  }
  return plan;
}

std::string describe(const HopperForwardPlan& plan) {
  return concatenate(
      "weights: ", plan.prepared == Prepared::nothing ? "made in the sweep" : "prepared first",
      "\nsweep: ", plan.blocks, " blocks, each with ", plan.tile_features, " x ",
      plan.slices * Plan::kSliceColumns, " of a state\n");
}

}  // namespace attentile
