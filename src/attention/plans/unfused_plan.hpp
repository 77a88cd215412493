// How the unfused kernels run an attention call: as plain matrix products, with the scores in the
// workspace. See docs/internals/unfused.md.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "attention/problem.hpp"
#include "base/device_info.hpp"
#include "base/workspace.hpp"

namespace attentile {

struct UnfusedTile {
  int rows;
  int columns;
  int threads;
};

inline constexpr auto kUnfusedTiles = std::to_array<UnfusedTile>(
    {{16, 16, 32}, {32, 32, 32}, {16, 64, 32}, {64, 16, 32}, {64, 64, 128}});
inline constexpr int kUnfusedDepth = 16;  // the terms of a product's sums that one step adds
inline constexpr int kUnfusedWidth = 4;   // the numbers that a thread loads or stores at once

// A [rows, depth] matrix times a [depth, columns] one, for each group of heads of each item.
struct UnfusedProduct {
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int tile = 0;  // an index into kUnfusedTiles
  // So many blocks share each sum, and leave partial results.
  int splits = 1;
};

// The queries of all the heads in a group are the rows of one matrix.
struct UnfusedPlan {
  int64_t groups = 0;  // of query heads that share their keys and values
  int64_t pitch = 0;   // of a row of scores

  UnfusedProduct scores;
  UnfusedProduct out;  // forward only; the rest is for the backward pass
  UnfusedProduct grad_weights;
  UnfusedProduct grad_q;
  UnfusedProduct grad_k;
  UnfusedProduct grad_v;

  // Of float32 [items, heads, queries, pitch] arrays in the workspace.
  int64_t scores_offset = 0;
  int64_t gradients_offset = 0;
  int64_t bias_terms_offset = 0;  // the same as the last, unless a softcap makes them differ
};

// The kernels count them in 32 bits.
bool has_too_many_scores_to_hold(const AttentionProblem& problem);

// Than the tiled kernels. If it holds for a forward pass it does for the backward one too, whose
// tiled kernels would round float32 logits differently.
bool unfused_is_faster(const AttentionProblem& problem, const GpuInfo& gpu);

// Whether they are then faster than the decode kernel too.
inline bool unfused_beats_decoding(const AttentionProblem& problem) {
  return problem.keys <= (problem.type() == ElementType::float32 ? 32 : 16);
}

UnfusedPlan plan_unfused_attention(const AttentionProblem& problem, int64_t items,
                                   const GpuInfo& gpu, WorkspaceLayout& workspace);

std::string describe(const UnfusedPlan& plan);

}  // namespace attentile
