#include "attention/packed/bind.hpp"

namespace attentile {
namespace {

template <typename T>
T* at(std::byte* workspace, int64_t offset) {
  return reinterpret_cast<T*>(workspace + offset);
}

varlen::Side bind_side(const varlen::SideShape& shape, const Argument& offsets, std::byte* owners) {
  return {shape, offsets_in(offsets, offsets.view().data), at<varlen::Sequence>(owners, 0)};
}

varlen::AlibiRows bind_alibi(const ValidatedVarlen& call, const TileMapPlan& plan,
                             std::byte* workspace) {
  const Layout& slopes = call.problem().tokens.layouts.alibi_slopes;
  if (!slopes.present()) return {};
  const int64_t bytes = size_of(slopes.type);
  return {
      .query_offsets = at<int32_t>(workspace, plan.row_offsets),
      .slopes = plan.dense.layouts.alibi_slopes.row != 0 ? workspace + plan.row_slopes : nullptr,
      .given = {static_cast<const std::byte*>(call.data().alibi_slopes),
                {slopes.batch[0] * bytes, slopes.head * bytes, 0},
                1},
      .heads = static_cast<int>(plan.dense.query_heads),
      .slope_bytes = static_cast<int>(bytes)};
}

}  // namespace

BoundTileMap bind_tile_map(const ValidatedVarlen& call, const TileMapPlan& plan,
                           std::byte* workspace) {
  const VarlenProblem& problem = call.problem();
  const AttentionProblem& tokens = problem.tokens;
  const varlen::PackedTileMap packed_map{
      .count = static_cast<int>(problem.sequences),
      .queries = bind_side(plan.queries, call.query_offsets(), workspace + plan.query_owners),
      .keys = bind_side(plan.keys, call.key_offsets(), workspace + plan.key_owners),
      .band = tokens.band,
      .has_position = problem.has_query_offset,
      .position = tokens.query_offset,
      .positions = {static_cast<const int32_t*>(call.data().query_offsets),
                    {tokens.layouts.query_offsets.batch[0], 0, 0}},
      .sequences = at<varlen::Sequence>(workspace, plan.sequences),
      .outcome = at<varlen::Outcome>(workspace, plan.outcome),
      .key_ranges = at<Range<int>>(workspace, plan.key_ranges),
      .alibi = bind_alibi(call, plan, workspace)};

  BoundTileMap bound{packed_map, {}, {}, call.data()};
  bound.dense.key_ranges = packed_map.key_ranges;
  bound.dense.query_offsets = packed_map.alibi.query_offsets;
  if (packed_map.alibi.slopes != nullptr) bound.dense.alibi_slopes = packed_map.alibi.slopes;
  if (const int64_t heads = plan.dense.layouts.grad_alibi_slopes.row; heads != 0) {
    const Layout& result = tokens.layouts.grad_alibi_slopes;
    bound.dense.grad_alibi_slopes = workspace + plan.row_slope_gradients;
    bound.slope_gradient = {
        bound.dense.grad_alibi_slopes,
        static_cast<int>(heads),
        {call.data().grad_alibi_slopes, {result.batch[0], result.head, 0}, 0, result.type}};
  }
  for (const MovedOperand& operand : plan.operands) {
    varlen::RowMoves& list = operand.is_result ? bound.results : bound.inputs;
    varlen::RowMove& move = list.moves[list.count++] = operand.move;
    move.packed = static_cast<std::byte*>(call.data().*operand.data);
    if (!operand.in_place) bound.dense.*operand.data = move.padded = workspace + operand.offset;
  }
  return bound;
}

}  // namespace attentile
