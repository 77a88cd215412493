// Joins a tile map's plan to a call's memory.
#include "attention/packed/plan.hpp"

namespace attentile {
namespace {

template <typename T>
T* at(std::byte* workspace, int64_t offset) {
  return reinterpret_cast<T*>(workspace + offset);
}

varlen::AlibiRows bind_alibi(const AttentionProblem& problem, const AttentionData& data,
                             const TileMapPlan& plan, const AttentionProblem& dense,
                             std::byte* workspace) {
  const Layout& slopes = problem.layouts.alibi_slopes;
  if (!slopes.present()) return {};
  const int64_t bytes = size_of(slopes.type);
  return {.query_offsets = at<int32_t>(workspace, plan.row_offsets),
          .slopes = dense.layouts.alibi_slopes.row != 0 ? workspace + plan.row_slopes : nullptr,
          .given = {static_cast<const std::byte*>(data.alibi_slopes),
                    {slopes.batch[0] * bytes, slopes.head * bytes, 0},
                    1},
          .heads = static_cast<int>(problem.query_heads),
          .slope_bytes = static_cast<int>(bytes)};
}

varlen::RowMove row_move(const Operand& tensor, const AttentionProblem& problem,
                         const AttentionData& data) {
  const Layout& packed = problem.layouts.*tensor.layout;
  const MatrixShape shape = shape_of(tensor, problem);
  const int logarithm = &tensor == &operand::kLse ? 0 : &tensor == &operand::kRowStats ? 1 : -1;
  const int64_t element = size_of(packed.type);
  const bool in_vectors = logarithm < 0 && packed.column == 1 && packed.alignment == kVectorBytes &&
                          (shape.columns | packed.row | packed.head) * element % kVectorBytes == 0;
  const int64_t unit = in_vectors ? kVectorBytes : element;
  return {.packed = static_cast<std::byte*>(data.*tensor.data),
          .token_bytes = packed.row * element,
          .head_bytes = packed.head * element,
          .unit_stride_bytes = packed.column * unit,
          .unit_bytes = static_cast<int>(unit),
          .units =
              static_cast<int>(in_vectors ? shape.columns * element / kVectorBytes : shape.columns),
          .heads = static_cast<int>(shape.heads),
          .logarithm = logarithm,
          .of_keys = tensor.axes[1] == operand::keys};
}

bool is_result(const Operand& tensor, Pass pass) {
  if (pass == Pass::backward) return tensor.gradient_of != nullptr;
  return &tensor == &operand::kOut || &tensor == &operand::kLse || &tensor == &operand::kRowStats;
}

}  // namespace

BoundTileMap bind_tile_map(const AttentionProblem& problem, const AttentionData& data,
                           const TileMapPlan& plan, const AttentionProblem& dense,
                           std::byte* workspace) {
  const AttentionLayouts& layouts = problem.layouts;
  const varlen::PackedTileMap map{
      .count = static_cast<int>(problem.packed_sequences),
      .queries = {plan.queries, offsets_in(operand::kCuSeqlensQ, problem, data),
                  at<varlen::Sequence>(workspace, plan.query_owners)},
      .keys = {plan.keys, offsets_in(offsets_of_keys(problem), problem, data),
               at<varlen::Sequence>(workspace, plan.key_owners)},
      .band = problem.band,
      .has_position = !problem.aligns_ends && !layouts.query_offsets.present(),
      .position = problem.query_offset,
      .positions = {static_cast<const int32_t*>(data.query_offsets),
                    {layouts.query_offsets.batch[0], 0, 0}},
      .sequences = at<varlen::Sequence>(workspace, plan.sequences),
      .outcome = at<varlen::Outcome>(workspace, plan.outcome),
      .key_ranges = at<Range<int>>(workspace, plan.key_ranges),
      .alibi = bind_alibi(problem, data, plan, dense, workspace)};

  BoundTileMap bound{map, data};
  bound.dense.key_ranges = map.key_ranges;
  bound.dense.query_offsets = map.alibi.query_offsets;
  if (map.alibi.slopes != nullptr) bound.dense.alibi_slopes = map.alibi.slopes;
  if (const int64_t heads = dense.layouts.grad_alibi_slopes.row; heads != 0) {
    const Layout& result = layouts.grad_alibi_slopes;
    bound.dense.grad_alibi_slopes = workspace + plan.row_slope_gradients;
    bound.slope_gradient = {
        bound.dense.grad_alibi_slopes,
        dense.layouts.grad_alibi_slopes.type,
        static_cast<int>(heads),
        {data.grad_alibi_slopes, {result.batch[0], result.head, 0}, 0, result.type}};
  }
  // A result that stays in place is listed too, for the tokens outside every sequence.
  for (size_t index = 0; index < kTokenOperands.size(); ++index) {
    const Operand& tensor = *kTokenOperands[index];
    const std::optional<int64_t>& copy = plan.copies[index];
    const bool result = is_result(tensor, problem.pass);
    if (!(layouts.*tensor.layout).present() || (!copy && !result)) continue;
    varlen::RowMoves& list = result ? bound.results : bound.inputs;
    varlen::RowMove& move = list.moves[list.count++] = row_move(tensor, problem, data);
    if (copy) bound.dense.*tensor.data = move.padded = workspace + *copy;
  }
  return bound;
}

}  // namespace attentile
