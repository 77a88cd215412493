// Which portable kernels run an attention call, and in what order their blocks take the tiles.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/plans/gpu_common_plan.hpp"
#include "attention/plans/portable_tiles.hpp"
#include "attention/problem.hpp"
#include "base/device_info.hpp"
#include "base/tile_schedule.hpp"
#include "base/workspace.hpp"

namespace attentile {

// A launch with `column_blocks` blocks for each item of the schedule.
struct PortableLaunch {
  int tiles = 0;  // an index into the kernel's list in portable_tiles.hpp
  Products products = Products::mma;
  int kept_rows = 0;
  int column_blocks = 1;
  TileSchedule schedule;

  int64_t blocks() const { return int64_t{schedule.size()} * column_blocks; }
};

// A float32 tensor as float16 halves, packed in the workspace. Sizes are 1 where it broadcasts.
struct PortableSplit {
  int64_t items = 1;
  int64_t heads = 1;
  int64_t rows = 0;
  int64_t columns = 0;  // in each half
  int64_t halves_offset = 0;
  int64_t magnitudes_offset = 0;
};

struct PortableSplits {
  PortableSplit q, k, v;
  std::optional<PortableSplit> grad_out;
};

// A block owns one tile of the gradient and adds up one of `parts` shares of its terms. Each axis
// counts in either `owned` or `summed`, and is 1 in the other.
struct PortableBiasGradientLaunch {
  int tiles = 0;
  ScoreTiles owned;
  ScoreTiles summed;
  int parts = 1;
  // If a block's sum is not final: float32 tiles in the workspace, which a second kernel adds up.
  // For packed sequences it is a single float64 for each block.
  std::optional<int64_t> sums_offset;

  int64_t blocks() const { return owned.count() * parts; }
};

struct PortableAttentionPlan {
  std::optional<PortableSplits> splits;
  std::optional<PortableLaunch> forward;
  // Forward it writes the weights; backward it adds their gradient's share to each delta.
  std::optional<PortableLaunch> weights;
  std::optional<PortableLaunch> query_gradient;
  std::optional<PortableLaunch> key_gradients;
  bool sums_queries = false;  // the kernel of the keys' gradients adds up dQ too
  std::optional<PortableBiasGradientLaunch> bias_gradient;
  std::optional<PortableBiasGradientLaunch> slope_gradient;
};

PortableAttentionPlan plan_portable_attention(const AttentionProblem& problem, const GpuInfo& gpu,
                                              CommonGpuPlan& common, WorkspaceLayout& workspace);

// Only the returned weights and the gradients of the bias and the slopes, to run after another
// family's kernels.
PortableAttentionPlan plan_portable_score_results(const AttentionProblem& problem,
                                                  const GpuInfo& gpu, const CommonGpuPlan& common,
                                                  WorkspaceLayout& workspace);

// A line for each kernel.
std::string describe(const PortableAttentionPlan& plan);

}  // namespace attentile
