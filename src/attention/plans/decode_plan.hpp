// How the GPU's decode kernel cuts up a forward call. See docs/internals/decode.md.
#pragma once

#include <cstdint>
#include <string>

#include "attention/problem.hpp"
#include "base/target.hpp"

namespace attentile {

// A row is one query of one head, and a group is the query heads that share their keys and values.
// A task is a tile of one group's rows, and some of the value columns, over all the keys.
//
// A block's warps share out a task's rows, then its columns, and what remains of them its keys.
struct DecodeTiles {
  static constexpr int kWarps = 4;
  static constexpr int kWarpRows = 16;
  static constexpr int kWarpKeys = 16;  // that a warp takes at a time
  static constexpr int kMaxRows = kWarps * kWarpRows;
  static constexpr int kMaxKeys = kWarps * kWarpKeys;
  static constexpr int kMaxColumns = 256;  // of a warp
  static constexpr int kColumnStep = 64;
  static constexpr int kMaxStages = 3;
  static constexpr int kMaxCluster = 8;
  static constexpr int kParkedBytes = 384;  // of shared memory, in which warps keep their place
  static constexpr int kMaxJoinThreads = 512;
  // A partial result is a row's columns, then its reference logit and its sum, and padding.
  static constexpr int kPartialExtra = 8;

  // These three are of the builds for one width. `bytes` is the size of a row of the cache.
  ATTENTILE_HOST_DEVICE static constexpr int keys_at_fixed_width(int bytes) {
    return bytes > 256 ? kMaxKeys / 2 : kMaxKeys;
  }
  // Narrow rows take more instructions for each byte, so they need more warps to keep memory busy.
  ATTENTILE_HOST_DEVICE static constexpr int blocks_at_fixed_width(int bytes) {
    return bytes > 128 ? 2 : 3;
  }
  // A key and its value then fill one row of a panel between them.
  ATTENTILE_HOST_DEVICE static constexpr bool pairs_at_fixed_width(int bytes) {
    return bytes == 64;
  }

  // The base-2 logarithm of the warps that share out this many rows.
  ATTENTILE_HOST_DEVICE static constexpr int row_shift_for(int64_t rows) {
    return (rows > kWarpRows ? 1 : 0) + (rows > int64_t{2} * kWarpRows ? 1 : 0);
  }

  int group_heads = 1;
  int groups = 0;
  int row_shift = 0;     // the most that a task has
  int rows = 0;          // likewise
  int columns = 0;       // of a task, in whole steps
  int column_shift = 0;  // the base-2 logarithm of the warps that share them out
  int warp_columns = 0;
  int column_parts = 1;
  int keys = 0;
  int stages[3] = {};   // for each row shift, as the queries take the room of some
  int query_pitch = 0;  // in bytes, of whole panels
  int key_pitch = 0;
  int value_pitch = 0;  // 0 if the values lie in the rows of the keys
  int shared_bytes = 0;

  ATTENTILE_HOST_DEVICE int tile_rows() const { return kWarpRows << row_shift; }
  // Of each group, in a sequence of this many queries.
  ATTENTILE_HOST_DEVICE int row_tiles(int queries) const {
    return (queries * group_heads + tile_rows() - 1) / kWarpRows >> row_shift;
  }
  ATTENTILE_HOST_DEVICE int tasks(int queries) const {
    return groups * row_tiles(queries) * column_parts;
  }

  ATTENTILE_HOST_DEVICE int query_bytes(int shift) const {
    return (kWarpRows << shift) * query_pitch;
  }
  ATTENTILE_HOST_DEVICE int stage_bytes() const { return keys * (key_pitch + value_pitch); }
  ATTENTILE_HOST_DEVICE int partial_pitch() const { return columns + kPartialExtra; }
  // Of all the warps of a task.
  ATTENTILE_HOST_DEVICE int partial_bytes(int task_rows) const {
    return (kWarps >> row_shift_for(task_rows) >> column_shift) * task_rows * partial_pitch() *
           int{sizeof(float)};
  }

  // When a task ends, its partial results take the place of the queries and the stages.
  int least_shared_bytes() const {
    int bytes = partial_bytes(kWarpRows);
    for (int shift = 0; shift <= row_shift; ++shift)
      bytes = larger(bytes, query_bytes(shift) + stages[shift] * stage_bytes());
    return bytes + kParkedBytes;
  }

  // How many stages fit if the partial results lie behind them instead. With two or more, the
  // copies need not stop between a task's chunks.
  ATTENTILE_HOST_DEVICE int stages_beside_partials(int task_rows) const {
    const int room =
        shared_bytes - query_bytes(row_shift_for(task_rows)) - partial_bytes(task_rows);
    return (room - kParkedBytes) / stage_bytes();
  }
};

// Under batch_invariant, a task's keys are cut into 2^levels chunks, whose results are the leaves
// of a binary tree of sums. There are enough for the sequence to fill the card alone.
struct DecodeChunks {
  static constexpr int kMaxLevels = 8;
  // The fewest tiles in each of two chunks, of many, and of more than fill the card.
  static constexpr int kLeastTiles = 3;
  static constexpr int kUsualTiles = 6;
  static constexpr int kSpareTiles = 12;

  int filling = 0;  // about as many blocks as keep memory busy; 0 without batch_invariant

  ATTENTILE_HOST_DEVICE bool present() const { return filling != 0; }

  // For a sequence that has this many tasks, each with this many tiles of keys. Every chunk has a
  // cost when the batch is large, so the more there are, the longer they must be.
  ATTENTILE_HOST_DEVICE int levels(int tasks, int key_tiles) const {
    int count = 0;
    ATTENTILE_KEEP_ROLLED
    for (; count < kMaxLevels && tasks <= filling >> count; ++count) {
      const bool filled = 2 * tasks > filling >> count;
      if (key_tiles >> (count + 1) <
          (filled ? kSpareTiles : smaller(count + kLeastTiles, kUsualTiles)))
        break;
    }
    return count;
  }
};

struct GpuDecodePlan {
  DecodeTiles tiles;
  DecodeChunks chunks;
  int batch_axis = 0;    // each index of the others has launches of its own
  int64_t items = 0;     // along it
  int most_queries = 0;  // longer sequences are left to another kernel
  int64_t blocks = 0;    // 0 if there is no row
  int multiprocessors = 0;
  // Each task has this many blocks of its own, a power of two. If 0, all blocks take equal shares
  // of all the keys, and a second kernel joins their results.
  int cluster = 0;
  // A unit of those shares is 2^unit_shift tiles of keys, so that 32 bits can count them.
  int unit_shift = 0;
  bool hopper = false;
  bool evicts_first = false;  // whether keys and values are the first to leave the L2 cache
  bool fixed_width = false;   // whether a build for just this width of rows takes it

  // Whether rows are whole, aligned vectors. If not, the kernel gathers them element by element.
  bool q_in_vectors = true;
  bool k_in_vectors = true;
  bool v_in_vectors = true;
  bool out_in_vectors = true;

  int join_threads = 0;  // in a block of the second kernel
  int slots = 0;         // in the workspace, for each block: tiles of partial results
  int64_t workspace_bytes = 0;
};

// An estimate, against the tiled kernels. They multiply faster, but neither split the keys nor put
// a group's heads in one tile.
bool decoding_is_faster(const AttentionProblem& problem, const GpuInfo& gpu);

// For a problem that the kernel takes. It does not touch sequences with more than `most_queries`.
GpuDecodePlan plan_gpu_decode(const AttentionProblem& problem, const GpuTarget& target,
                              int64_t most_queries = INT64_MAX);

std::string describe(const GpuDecodePlan& plan);

}  // namespace attentile
