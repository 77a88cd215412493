// How packed sequences become a dense problem, by way of their tile map.
// See docs/internals/softmax-attention.md.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "attention/capabilities.hpp"
#include "attention/operands.hpp"
#include "attention/packed/row_moves.hpp"
#include "attention/packed/slope_gradient.hpp"
#include "attention/packed/tile_map.hpp"
#include "attention/plans/gpu_common_plan.hpp"

namespace attentile {

// Which tokens stay where they lie. The others are copied, with each sequence padded to whole
// tiles.
struct Arrangement {
  // Every GPU kernel's tiles divide this, but for Hopper's forward tiles of 192 or 256 queries.
  int64_t tile_rows = kPackedTileRows;
  bool queries_in_place = false;
  bool keys_in_place = false;
  bool kernels_follow_map = false;  // and so still see packed sequences
  Objection reason = {};            // why anything is copied
};

Arrangement arrange_on_cpu(const AttentionProblem& problem);
Arrangement arrange_on_gpu(const AttentionProblem& problem, const GpuTarget& target);

// The operands that have a row for each token.
inline constexpr std::array kTokenOperands = {
    &operand::kQ,     &operand::kK,        &operand::kV,       &operand::kOut,
    &operand::kLse,   &operand::kRowStats, &operand::kGradOut, &operand::kGradLse,
    &operand::kGradQ, &operand::kGradK,    &operand::kGradV};

// Offsets are into the workspace.
struct TileMapPlan {
  varlen::SideShape queries;
  varlen::SideShape keys;
  Objection reason;
  std::array<std::optional<int64_t>, kTokenOperands.size()> copies;

  int64_t sequences = 0;
  int64_t query_owners = 0;
  int64_t key_owners = 0;
  int64_t outcome = 0;
  int64_t key_ranges = 0;
  int64_t row_offsets = 0;  // for ALiBi
  int64_t row_slopes = 0;
  int64_t row_slope_gradients = 0;
  int64_t bytes = 0;
};

// `dense` starts as a copy of the problem, and becomes the one that the kernels run.
TileMapPlan plan_tile_map(const AttentionProblem& problem, const Arrangement& how,
                          AttentionProblem& dense);

std::string describe(const TileMapPlan& plan);

// A plan joined to a call's memory.
struct BoundTileMap {
  varlen::PackedTileMap map;
  AttentionData dense;
  varlen::RowMoves inputs{};
  varlen::RowMoves results{};
  varlen::SlopeGradient slope_gradient{};
};

BoundTileMap bind_tile_map(const AttentionProblem& problem, const AttentionData& data,
                           const TileMapPlan& plan, const AttentionProblem& dense,
                           std::byte* workspace);

inline const Operand& offsets_of_keys(const AttentionProblem& problem) {
  return problem.layouts.cu_seqlens_k.present() ? operand::kCuSeqlensK : operand::kCuSeqlensQ;
}

inline varlen::Offsets offsets_in(const Operand& tensor, const AttentionProblem& problem,
                                  const AttentionData& data) {
  const Layout& layout = problem.layouts.*tensor.layout;
  return {data.*tensor.data, layout.head, layout.type == ElementType::int64};
}

}  // namespace attentile
