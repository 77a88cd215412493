// How the GPU's decode kernel cuts up a forward call. See docs/internals/decode.md.
#pragma once

#include <cstdint>
#include <string>

#include "attention/problem.hpp"
#include "base/target.hpp"

namespace attentile {

// A row is one query of one head, and a group is the query heads that share their keys and values.
// A task is a tile of one group's rows, and some of the value columns, over all the keys.
struct DecodeTiles {
  static constexpr int kWarps = 4;
  static constexpr int kWarpRows = 16;
  static constexpr int kWarpKeys = 16;  // that a warp takes at a time
  static constexpr int kMaxRows = kWarps * kWarpRows;
  static constexpr int kMaxKeys = kWarps * kWarpKeys;
  static constexpr int kMaxColumns = 256;
  static constexpr int kColumnStep = 64;
  static constexpr int kMaxCluster = 8;
  // A partial result is a row's columns, then its reference logit and its sum, and padding.
  static constexpr int kPartialExtra = 8;

  ATTENTILE_HOST_DEVICE static constexpr int keys_at_fixed_width(int columns) {
    return columns == kMaxColumns ? kMaxKeys / 2 : kMaxKeys;
  }

  int group_heads = 1;
  int groups = 0;
  int row_tiles = 0;  // of each group
  int row_warps = 1;  // 1, 2 or 4; warps with the same rows share out the keys
  int rows = 0;       // the most that a task has
  int columns = 0;    // of a task, in whole steps
  int column_parts = 1;
  int keys = 0;
  int stages = 0;
  int key_pitch = 0;  // in bytes, of whole panels
  int value_pitch = 0;

  ATTENTILE_HOST_DEVICE int tasks_per_sequence() const { return groups * row_tiles * column_parts; }
  ATTENTILE_HOST_DEVICE int query_bytes() const { return row_warps * kWarpRows * key_pitch; }
  ATTENTILE_HOST_DEVICE int stage_bytes() const { return keys * (key_pitch + value_pitch); }
  ATTENTILE_HOST_DEVICE int partial_pitch() const { return columns + kPartialExtra; }

  // When a task ends, each warp's partial results take the place of the queries and the stages.
  int shared_bytes() const {
    return larger(query_bytes() + stages * stage_bytes(),
                  kMaxRows * partial_pitch() * int{sizeof(float)});
  }
};

struct GpuDecodePlan {
  DecodeTiles tiles;
  int64_t blocks = 0;  // 0 if there is no row
  int64_t shared_limit = 0;
  // Each task has this many blocks of its own, a power of two. If 0, all blocks take equal shares
  // of all the keys, and a second kernel joins their results.
  int cluster = 0;
  bool hopper = false;
  bool evicts_first = false;  // whether keys and values are the first to leave the L2 cache
  bool fixed_width = false;   // whether a build for just this width of rows takes it

  // Whether rows are whole, aligned vectors. If not, the kernel gathers them element by element.
  bool q_in_vectors = true;
  bool k_in_vectors = true;
  bool v_in_vectors = true;
  bool out_in_vectors = true;

  int64_t workspace_bytes = 0;  // for two tiles of partial results from each block
};

// An estimate, against the tiled kernels. They multiply faster, but neither split the keys nor put
// a group's heads in one tile.
bool decoding_is_faster(const AttentionProblem& problem, const GpuInfo& gpu);

// For a problem that the kernel takes.
GpuDecodePlan plan_gpu_decode(const AttentionProblem& problem, const GpuTarget& target);

std::string describe(const GpuDecodePlan& plan);

}  // namespace attentile
