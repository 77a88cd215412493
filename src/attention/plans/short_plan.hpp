// How Hopper's kernels for short rows run a call. A block holds every key and value of one head in
// shared memory, and the queries stream past. See docs/internals/short.md.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "attention/plans/gpu_common_plan.hpp"
#include "attention/problem.hpp"
#include "base/device_info.hpp"
#include "base/workspace.hpp"

namespace attentile {

inline constexpr int kShortTile = 64;  // queries or keys

inline constexpr int kShortSlab = 16;  // a warp's queries, all of one head
inline constexpr int kShortStep = 32;  // keys whose gradients are computed at a time

// Each tier is compiled apart, and takes what the one before it does. Every option that a kernel
// holds costs registers, even when it is not used.
enum class ShortTier {
  plain,    // bands
  masked,   // key ranges, masks, sinks and dropout
  biased,   // a bias, and its gradient if sequences share it
  general,  // everything
};
inline constexpr int kShortTiers = 4;

// Going forward, a row's scores are all in registers at once. Those kernels have no biased tier.
inline constexpr int kShortForwardTiles = 2;

// The groups are the warpgroups that share a multiprocessor, which decides their registers. With
// none there is no such kernel.
struct ShortKernel {
  int features;
  int forward_groups[kShortForwardTiles];  // by the tiles of keys
  int backward_groups;                     // each tile of keys takes one
};

inline constexpr auto kShortKernels = std::to_array<ShortKernel>(
    {{32, {6, 4}, 4}, {64, {6, 4}, 4}, {128, {4, 4}, 2}, {256, {2, 0}, 0}});

// Where a block's buffers begin in its shared memory, in bytes. The keys and values come first.
struct ShortSharedLayout {
  int queries = 0;
  int query_bytes = 0;  // forward, of one warpgroup's stages
  int scores = 0;       // this and the next two only in the backward pass
  int outputs = 0;      // of every tile but the first, whose lie where the scores will
  int rows = 0;
  int dropout_keys = 0;
  int bytes = 0;
};

// What the backward kernel keeps in shared memory about the current tile of queries.
struct ShortQueryRows {
  struct alignas(16) Row {
    float reference;
    float shift;
    float delta;
    int16_t key_begin;
    int16_t key_end;
  };

  Row rows[kShortTile];
  // Of each slab. The first has a bit for each kShortStep keys of which any query sees one.
  alignas(16) uint32_t live_steps[kShortTile / kShortSlab];
  bool needs_mask_bits[kShortTile / kShortSlab];
  float arriving[2][3][kShortTile];  // two stages of row_stats and grad_lse
};

struct ShortPlan {
  int kernel = 0;  // an index into kShortKernels
  ShortTier tier = ShortTier::plain;
  int groups = 0;  // warpgroups in a block
  int key_tiles = 0;
  ShortSharedLayout shared;

  // A block takes one group of heads, one split of their queries, and a run of sequences.
  int head_groups = 0;
  int splits = 0;
  int split_tiles = 0;  // of queries
  int runs = 0;
  int run_sequences = 0;

  // Each block's float32 sums of the gradient of a bias that sequences share.
  std::optional<int64_t> bias_sums_offset;

  int64_t blocks() const { return int64_t{head_groups} * splits * runs; }
};

// Whether a sequence's keys fit in one block, with the problem's features and in its pass.
bool has_short_rows(const AttentionProblem& problem);

// The kernels compute addresses from strides of 32 bits.
bool has_narrow_strides(const AttentionProblem& problem);

// Whether they would beat the tiled kernels on a problem that they take.
bool short_is_faster(const AttentionProblem& problem, const GpuInfo& gpu);

ShortPlan plan_short_attention(const AttentionProblem& problem, const GpuInfo& gpu,
                               const CommonGpuPlan& common, WorkspaceLayout& workspace);

std::string describe(const ShortPlan& plan);

}  // namespace attentile
