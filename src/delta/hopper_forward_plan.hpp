// How the delta rule's forward pass runs on Hopper.
#pragma once

#include <cstdint>
#include <string>

#include "base/device_info.hpp"
#include "base/workspace.hpp"
#include "delta/gpu_tiles.hpp"

namespace attentile {

// A track is the work of one block on one head of one sequence: `slices` slices of the state's
// columns, over all the chunks. See docs/internals/delta-hopper-forward.md.
struct HopperForwardPlan {
  static constexpr int kSliceColumns = 64;
  static constexpr int kMostFeatures = 128;
  static constexpr int kStepBytes = 32;

  // What a first kernel leaves in the workspace for each chunk and head.
  enum class Prepared : uint8_t { nothing, weights, weights_and_rows };

  Prepared prepared = Prepared::nothing;
  int tile_features = 0;  // 64 or 128
  int slices = 0;         // 1 or 2
  int tracks_per_head = 0;
  int team = 0;  // this many blocks run tracks of the same keys side by side
  int blocks = 0;
  int least_steps = 0;  // that a block takes before the next one gets any
  int most_steps = 0;

  // Offsets in the workspace.
  int64_t itineraries = 0;
  int64_t handed_states = 0;
  int64_t prepared_chunks = 0;

  static constexpr int64_t weight_bytes(int features) {
    return kChunkBytes * (delta::kChunkTokens + features) + 1024;
  }
  static constexpr int64_t row_bytes(int features) { return kChunkBytes * 2 * features; }

 private:
  static constexpr int64_t kChunkBytes = int64_t{2} * delta::kChunkTokens;  // of one column
};

// Why these kernels cannot run the problem; null if they can.
const char* hopper_forward_objection(const DeltaProblem& problem);

HopperForwardPlan plan_hopper_forward(const DeltaProblem& problem, const GpuInfo& gpu,
                                      WorkspaceLayout& workspace);

std::string describe(const HopperForwardPlan& plan);

}  // namespace attentile
