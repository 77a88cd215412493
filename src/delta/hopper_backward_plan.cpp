#include "delta/hopper_backward_plan.hpp"

#include "base/planning.hpp"

namespace attentile {
namespace {

using namespace delta::hopper_backward;

// Each value head has a sweep in either direction for each slice.
double sweeps_of_key_head(const DeltaProblem& problem, const RecordLayout& record) {
  return work_of(problem.sequences, problem.group(), record.slices, 2);
}

// A long sweep takes as long for one head as for many, so a round must still fill the card.
int key_heads_of_round(const DeltaProblem& problem, const RecordLayout& record,
                       const GpuInfo& gpu) {
  constexpr double kWantedBytes = 0x1p31;
  const double head_bytes = work_of(delta::chunk_bound(problem), problem.group(), record.bytes, 2);
  const double fit = kWantedBytes / head_bytes;
  const double fill = gpu.multiprocessors / sweeps_of_key_head(problem, record);
  const auto heads =
      static_cast<int64_t>(clamped(larger(fit, fill), 1.0, work_of(problem.key_heads)));
  return static_cast<int>(ceil_div(problem.key_heads, problem.key_heads / heads));
}

// Two slices in a block share their loads and their start, but each chunk takes longer. Among
// packed sequences, one long one could then hold up the rest.
bool pairs_slices(const DeltaProblem& problem, const HopperDeltaBackwardPlan& plan,
                  const GpuInfo& gpu) {
  constexpr int64_t kShortTokens = 512;
  if (plan.record.slices % 2 != 0) return false;
  if (problem.packed() && problem.tokens > problem.sequences * kShortTokens) return false;
  return sweeps_of_key_head(problem, plan.record) * plan.round_key_heads > gpu.multiprocessors;
}

}  // namespace

const char* hopper_backward_objection(const DeltaProblem& problem) {
  if (problem.type() == ElementType::float32) return "its backward pass takes 16-bit types only";
  if (!problem.corrects) return "its backward pass takes only the delta rule itself";
  if (problem.key_features > int64_t{kMostKeyPanels} * kPanelColumns) {
    return "its backward pass takes at most 128 key features";
  }
  return nullptr;
}

HopperDeltaBackwardPlan plan_hopper_backward(const DeltaProblem& problem, const GpuInfo& gpu,
                                             WorkspaceLayout& workspace) {
  HopperDeltaBackwardPlan plan;
  plan.record = RecordLayout(problem);
  plan.round_key_heads = key_heads_of_round(problem, plan.record, gpu);
  plan.block_slices = pairs_slices(problem, plan, gpu) ? 2 : 1;
  const int64_t chunks = delta::chunk_bound(problem);
  plan.gradient_blocks =
      static_cast<int>(smaller<int64_t>(chunks * plan.round_key_heads, gpu.multiprocessors));

  const int64_t heads = plan.round_key_heads * problem.group();
  plan.numbers = workspace.reserve({chunks, heads, kChunkNumbersBytes});
  for (int64_t& piece : plan.records) {
    piece = workspace.reserve({chunks, heads, plan.record.bytes});
  }
  if (plan.record.feature_decay && problem.group() > 1) {
    plan.head_sums = workspace.reserve({plan.gradient_blocks, kHeadSumsBytes});
  }
  return plan;
}

std::string describe(const HopperDeltaBackwardPlan& plan) {
  return "key heads at a time: " + std::to_string(plan.round_key_heads) +
         "\nvalue features of a sweep: " + std::to_string(plan.block_slices * kPanelColumns) + "\n";
}

}  // namespace attentile
