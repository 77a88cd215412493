#include "attention/packed/plan.hpp"

#include "base/failure.hpp"
#include "base/staging.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 30;

// A [rows, heads, columns] array in the workspace.
Layout rows_of(ElementType type, int64_t head, int64_t row, int64_t column = 0) {
  return {.type = type, .alignment = kVectorBytes, .head = head, .row = row, .column = column};
}

// Positions remain only for ALiBi. Each row gives its share of the slopes' gradient.
void plan_alibi(PackedRowsPlan& plan, WorkspaceLayout& workspace) {
  const AttentionProblem& dense = plan.dense;
  AttentionLayouts& layouts = plan.dense.layouts;
  layouts.query_offsets = {};
  if (!layouts.alibi_slopes.present()) return;
  layouts.query_offsets = rows_of(ElementType::int32, 0, 1);
  plan.query_offsets = workspace.reserve({dense.queries, sizeof(int32_t)});
  if (Layout& slopes = layouts.alibi_slopes; slopes.batch[0] != 0) {
    slopes = rows_of(slopes.type, 1, dense.query_heads);
    plan.slopes = workspace.reserve({dense.queries, slopes.row, size_of(slopes.type)});
  }
  if (Layout& gradient = layouts.grad_alibi_slopes; gradient.batch[0] != 0) {
    const int64_t heads = gradient.head == 0 ? 1 : dense.query_heads;
    gradient = rows_of(wide_type(dense.type()), heads > 1 ? 1 : 0, heads);
    plan.slope_gradients = workspace.reserve({dense.queries, heads, size_of(gradient.type)});
  }
}

TileMapPlan::Side plan_side(int64_t tokens, int64_t sequences, int tile_rows,
                            WorkspaceLayout& workspace) {
  const int64_t tiles = varlen::most_tiles(tokens, sequences, tile_rows);
  if (tiles * tile_rows > kMaxRows) {
    fail(Fault::unsupported, "in whole tiles of ", tile_rows, " tokens, the sequences have ",
         tiles * tile_rows, " in all; the limit is 2^30");
  }
  return {tile_rows, static_cast<int>(tiles),
          workspace.reserve({tiles, sizeof(varlen::TileOwner)})};
}

}  // namespace

PackedRowsPlan plan_packed_rows(const AttentionProblem& problem) {
  PackedRowsPlan plan{problem};
  AttentionProblem& dense = plan.dense;
  dense.query_layout = QueryLayout::dense;
  dense.key_source = KeySource::dense;
  dense.band = {};
  dense.layouts.key_ranges = rows_of(ElementType::int32, 0, 2, 1);

  WorkspaceLayout workspace;
  plan.key_ranges = workspace.reserve({dense.queries, sizeof(Range<int>)});
  plan_alibi(plan, workspace);
  plan.bytes = workspace.bytes();
  return plan;
}

TileMapPlan plan_tile_map(const AttentionProblem& problem, int query_tile_rows, int key_tile_rows) {
  const int64_t sequences = problem.packed_sequences;
  WorkspaceLayout workspace;
  TileMapPlan plan;
  plan.sequences = workspace.reserve({sequences, sizeof(varlen::PlacedSequence)});
  plan.queries = plan_side(problem.queries, sequences, query_tile_rows, workspace);
  plan.keys = plan_side(problem.keys, sequences, key_tile_rows, workspace);
  plan.bytes = workspace.bytes();
  return plan;
}

varlen::PackedTileMap TileMapPlan::bind(std::byte* workspace) const {
  const auto owners_of = [&](const Side& side) {
    return varlen::TileOwners{reinterpret_cast<varlen::TileOwner*>(workspace + side.owners),
                              side.tile_rows, side.tiles};
  };
  return {reinterpret_cast<varlen::PlacedSequence*>(workspace + sequences), owners_of(queries),
          owners_of(keys)};
}

}  // namespace attentile
