#include "delta/portable_plan.hpp"

#include "base/planning.hpp"
#include "delta/gpu_tiles.hpp"

namespace attentile {
namespace {

constexpr double kWantedBytes = 0x1p30;

double sweeps_of_head(const DeltaProblem& problem, const PortableDeltaPlan& plan, int warps) {
  return work_of(problem.sequences, ceil_div(plan.value_steps, warps), problem.backward ? 2 : 1);
}

// Whole groups, in rounds of equal size. Fewer sweeps than fill the card would take no less time.
int heads_of_round(const DeltaProblem& problem, const GpuInfo& gpu, const PortableDeltaPlan& plan,
                   int chunk_bytes) {
  const double fit = kWantedBytes / work_of(delta::chunk_bound(problem), chunk_bytes);
  const double fill = work_of(2, gpu.multiprocessors) / sweeps_of_head(problem, plan, 4);
  const double groups = larger(fit, fill) / work_of(problem.group());
  const int64_t rounds = ceil_div(
      problem.key_heads, static_cast<int64_t>(clamped(groups, 1.0, work_of(problem.key_heads))));
  return static_cast<int>(ceil_div(problem.key_heads, rounds) * problem.group());
}

}  // namespace

PortableDeltaPlan plan_portable_delta(const DeltaProblem& problem, const GpuInfo& gpu,
                                      WorkspaceLayout& workspace) {
  using namespace delta;
  const TileFormat format(problem.type());
  const auto steps_of = [](int64_t features) {
    return ceil_div(static_cast<int>(features), kTileSize);
  };
  PortableDeltaPlan plan;
  plan.key_steps = round_up(steps_of(problem.key_features), format.steps_together());
  plan.value_steps = steps_of(problem.value_features);
  const int ring_bytes = kPortableSharedBytes - plan.key_steps * kStateStepBytes;
  plan.slots = smaller(ring_bytes / kSlotBytes, kMostSlots);

  RecordLayout& record = plan.record;
  record.scores = plan.key_steps * format.read_step_bytes();
  record.betas = record.scores + format.scores_bytes();
  record.feedback = record.betas + TileFormat::betas_bytes();
  record.writes = record.feedback + (problem.backward ? format.feedback_bytes() : 0);
  record.bytes = round_up(record.writes + plan.key_steps * format.write_step_bytes(), 128);

  const int traced_steps = problem.backward ? plan.value_steps : 0;
  const int state_bytes = traced_steps * plan.key_steps * format.plain_bytes();
  const int errors_bytes = traced_steps * kChunkTiles * format.fine_bytes();
  const int updates_bytes = traced_steps * kChunkTiles * format.plain_bytes();
  plan.round_heads = heads_of_round(problem, gpu, plan,
                                    record.bytes + 2 * state_bytes + errors_bytes + updates_bytes);
  const bool underfills =
      sweeps_of_head(problem, plan, 2) * plan.round_heads <= gpu.multiprocessors;
  plan.sweep_warps = underfills || plan.value_steps <= 2 ? 2 : 4;

  const auto for_each_chunk = [&](int bytes) {
    return workspace.reserve({plan.round_heads, chunk_bound(problem), bytes});
  };
  plan.records_offset = for_each_chunk(record.bytes);
  plan.states_offset = for_each_chunk(state_bytes);
  plan.grad_states_offset = for_each_chunk(state_bytes);
  plan.errors_offset = for_each_chunk(errors_bytes);
  plan.grad_updates_offset = for_each_chunk(updates_bytes);
  return plan;
}

std::string describe(const PortableDeltaPlan& plan) {
  return concatenate("tiles: ", delta::kChunkTokens, " tokens, a state of ",
                     plan.key_steps * delta::kTileSize, " x ", plan.sweep_warps * delta::kTileSize,
                     ", ", plan.slots, " slots\nrounds: of ", plan.round_heads, " value heads\n");
}

}  // namespace attentile
