// The part of a GPU attention plan that every kernel family shares: how the batch is launched, and
// the passes that run around the family's kernels.
#pragma once

#include <cstdint>
#include <optional>

#include "attention/problem.hpp"
#include "base/target.hpp"
#include "base/workspace.hpp"

namespace attentile {

// The rows in a tile of the packed tile map, except for the queries of the forward pass.
inline constexpr int kPackedTileRows = 128;

// The scan of a mask or a bias. Its sizes are 1 on the axes where that tensor broadcasts.
struct ScanPlan {
  int64_t items = 1;
  int64_t heads = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t cells_offset = 0;
  int64_t bounding_ranges_offset = 0;
  std::optional<int64_t> bits_offset;

  int64_t cell_rows() const;
  int64_t cell_columns() const;
  int64_t words() const { return 2 * cell_columns(); }
};

// Offsets are into the workspace.
struct CommonGpuPlan {
  // Kernels see this one batch axis. The host steps through the others, if there are any.
  int batch_axis = 0;
  int64_t items = 0;
  bool hopper = false;  // whether kernels may use the instructions of sm_90a

  std::optional<ScanPlan> mask_scan;
  std::optional<ScanPlan> bias_scan;

  // The exact route, which redoes the results that are not finite.
  static constexpr int kExactBlocksPerMultiprocessor = 4;
  int exact_blocks = 0;
  int64_t alarm_offset = 0;
  int64_t records_offset = 0;  // this and the next two only in the backward pass
  int64_t group_keys_offset = 0;
  int64_t slope_shares_offset = 0;

  // The rest is for the backward pass. Kernels write dK and dV once for each of this many groups of
  // neighbouring query heads; it is a multiple of both the key and the value heads.
  int64_t head_groups = 0;
  int64_t blocks_per_head = 0;  // QueryBlocks; an even number
  int64_t query_blocks_offset = 0;
  std::optional<int64_t> dropout_rows_offset;  // a DropoutRow for each entry of each QueryBlock
  std::optional<int64_t> sink_sums_offset;

  // Kernels find these zeroed, and may hand out their tiles by them.
  static constexpr int kCounters = 3;
  int64_t counters_offset = 0;

  // Set by reserve_query_sums. Kernels find the sums zeroed.
  int64_t query_sum_bytes_per_block = 0;
  int64_t query_sums_offset = 0;
};

// How many tiles cover the queries or the keys of one head.
int64_t count_tiles(const AttentionProblem& problem, int64_t tokens, int64_t tile_rows);

// Whether a kernel with such tiles can follow the tile map, if there is one.
bool follows_tile_map(const AttentionProblem& problem, int64_t tile_rows);

// The sums of dQ have whole tiles for each packed sequence, which is too much for short ones.
bool has_room_for_query_sums(const AttentionProblem& problem);

// Whether some tiles have much more to do than others.
bool has_uneven_tiles(const AttentionProblem& problem);

CommonGpuPlan plan_common_passes(const AttentionProblem& problem, const GpuTarget& target,
                                 WorkspaceLayout& workspace);

// The rest of a CommonGpuPlan, for the tiled backward kernels.
void plan_backward_preparation(const AttentionProblem& problem, const GpuInfo& gpu,
                               CommonGpuPlan& plan, WorkspaceLayout& workspace);

// For a family that adds dQ up in global memory, with so many bytes for each query.
void reserve_query_sums(const AttentionProblem& problem, int64_t query_bytes, CommonGpuPlan& plan,
                        WorkspaceLayout& workspace);

}  // namespace attentile
