#include "delta/portable_plan.hpp"

#include "delta/gpu_tiles.hpp"

namespace attentile {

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
  const int64_t narrow_blocks = problem.sequences * problem.value_heads *
                                ceil_div(plan.value_steps, 2) * (problem.backward ? 2 : 1);
  plan.sweep_warps = narrow_blocks <= gpu.multiprocessors || plan.value_steps <= 2 ? 2 : 4;

  RecordLayout& record = plan.record;
  record.scores = plan.key_steps * format.read_step_bytes();
  record.betas = record.scores + format.scores_bytes();
  record.feedback = record.betas + TileFormat::betas_bytes();
  record.writes = record.feedback + (problem.backward ? format.feedback_bytes() : 0);
  record.bytes = round_up(record.writes + plan.key_steps * format.write_step_bytes(), 128);

  const auto for_each_chunk = [&](int bytes) {
    return workspace.reserve({problem.value_heads, chunk_bound(problem), bytes});
  };
  plan.records_offset = for_each_chunk(record.bytes);
  if (!problem.backward) return plan;
  const int state_bytes = plan.key_steps * plan.value_steps * format.plain_bytes();
  plan.states_offset = for_each_chunk(state_bytes);
  plan.grad_states_offset = for_each_chunk(state_bytes);
  plan.errors_offset = for_each_chunk(plan.value_steps * kChunkTiles * format.fine_bytes());
  plan.grad_updates_offset = for_each_chunk(plan.value_steps * kChunkTiles * format.plain_bytes());
  return plan;
}

std::string describe(const PortableDeltaPlan& plan) {
  return concatenate("tiles: ", delta::kChunkTokens, " tokens, a state of ",
                     plan.key_steps * delta::kTileSize, " x ", plan.sweep_warps * delta::kTileSize,
                     ", ", plan.slots, " slots\n");
}

}  // namespace attentile
