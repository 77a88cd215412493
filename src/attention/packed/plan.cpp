#include "attention/packed/plan.hpp"

#include <algorithm>

#include "base/failure.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 30;

// Dropout is drawn by row, so its tile map must suit every kernel of both passes on every device.
Arrangement arrange_for_dropout() {
  return {.tile_rows = 384, .reason = Objection("dropout is drawn by row")};
}

varlen::SideShape plan_side(int64_t tokens, int64_t longest, int64_t sequences, int64_t tile_rows,
                            bool in_place) {
  const int64_t tiles = varlen::most_tiles(tokens, sequences, tile_rows);
  if (tiles * tile_rows > kMaxRows) {
    fail(Fault::unsupported, "padded to ", tile_rows, " tokens, the sequences have ",
         tiles * tile_rows, " in all; the limit is 2^30");
  }
  return {static_cast<int>(tokens), static_cast<int>(longest), static_cast<int>(tile_rows),
          static_cast<int>(tiles), in_place};
}

int64_t dense_rows(const varlen::SideShape& side) {
  return side.in_place ? side.tokens : int64_t{side.tiles} * side.tile_rows;
}

// A [rows, heads, columns] array in the workspace.
Layout rows_of(ElementType type, int64_t head, int64_t row, int64_t column = 0) {
  return {.type = type, .alignment = kVectorBytes, .head = head, .row = row, .column = column};
}

// Key ranges hold all the masking. But if queries and keys share their rows, a band spares the
// backward kernels a search of all queries for those that see a tile of keys.
Band dense_band(const AttentionProblem& problem, const Arrangement& how) {
  if (problem.layouts.cu_seqlens_k.present() || how.queries_in_place || how.keys_in_place ||
      problem.layouts.query_offsets.present() || problem.query_offset != 0) {
    return {};
  }
  return {std::min(problem.band.left, problem.longest_keys),
          std::min(problem.band.right, problem.longest_keys)};
}

// Positions remain only for ALiBi. What belongs to a sequence is given for each of its rows, and
// each row gives its share of the slopes' gradient.
void plan_alibi(AttentionProblem& dense, TileMapPlan& plan, WorkspaceLayout& workspace) {
  AttentionLayouts& layouts = dense.layouts;
  layouts.query_offsets = {};
  if (!layouts.alibi_slopes.present()) return;
  layouts.query_offsets = rows_of(ElementType::int32, 0, 1);
  plan.row_offsets = workspace.reserve({dense.queries, sizeof(int32_t)});
  if (Layout& slopes = layouts.alibi_slopes; slopes.batch[0] != 0) {
    slopes = rows_of(slopes.type, 1, dense.query_heads);
    plan.row_slopes = workspace.reserve({dense.queries, slopes.row, size_of(slopes.type)});
  }
  if (Layout& gradient = layouts.grad_alibi_slopes; gradient.batch[0] != 0) {
    const int64_t heads = gradient.head == 0 ? 1 : dense.query_heads;
    gradient = rows_of(wide_type(dense.type()), heads > 1 ? 1 : 0, heads);
    plan.row_slope_gradients = workspace.reserve({dense.queries, heads, size_of(gradient.type)});
  }
}

void plan_copies(AttentionProblem& dense, TileMapPlan& plan, WorkspaceLayout& workspace) {
  for (size_t index = 0; index < kTokenOperands.size(); ++index) {
    const Operand& tensor = *kTokenOperands[index];
    Layout& layout = dense.layouts.*tensor.layout;
    const varlen::SideShape& side = tensor.axes[1] == operand::keys ? plan.keys : plan.queries;
    if (!layout.present() || side.in_place) continue;
    const MatrixShape shape = shape_of(tensor, dense);
    layout = rows_of(layout.type, shape.columns, shape.heads * shape.columns, 1);
    plan.copies[index] = workspace.reserve({shape.rows, layout.row, size_of(layout.type)});
  }
}

}  // namespace

// The CPU kernels ignore every hidden key, whatever it holds, so their tiles may span sequences.
Arrangement arrange_on_cpu(const AttentionProblem& problem) {
  if (problem.dropout_p > 0) return arrange_for_dropout();
  return {.queries_in_place = true, .keys_in_place = true};
}

Arrangement arrange_on_gpu(const AttentionProblem& problem, const GpuTarget& target) {
  if (problem.dropout_p > 0) return arrange_for_dropout();
  Objection reason = objection(Kernel::hopper, problem, target);
  if (!reason) reason = objection(Kernel::hopper_packed, problem, target);
  if (problem.packed_sequences == 0) reason = Objection("there is no sequence");
  // Going forward, kernels zero whatever lies outside a tile's key ranges.
  return {.queries_in_place = !reason,
          .keys_in_place = !reason || problem.pass == Pass::forward,
          .kernels_follow_map = !reason,
          .reason = reason};
}

TileMapPlan plan_tile_map(const AttentionProblem& problem, const Arrangement& how,
                          AttentionProblem& dense) {
  const int64_t sequences = problem.packed_sequences;
  TileMapPlan plan;
  plan.reason = how.reason;
  plan.queries = plan_side(problem.queries, problem.longest_queries, sequences, how.tile_rows,
                           how.queries_in_place);
  plan.keys =
      plan_side(problem.keys, problem.longest_keys, sequences, how.tile_rows, how.keys_in_place);
  if (!how.kernels_follow_map) {
    dense.query_layout = QueryLayout::dense;
    dense.key_source = KeySource::dense;
    dense.packed_sequences = 0;
  }
  dense.queries = dense_rows(plan.queries);
  dense.keys = dense_rows(plan.keys);
  dense.band = dense_band(problem, how);
  dense.layouts.key_ranges = rows_of(ElementType::int32, 0, 2, 1);

  WorkspaceLayout workspace;
  plan_alibi(dense, plan, workspace);
  plan_copies(dense, plan, workspace);
  plan.sequences = workspace.reserve({sequences, sizeof(varlen::Sequence)});
  plan.query_owners = workspace.reserve({plan.queries.tiles, sizeof(varlen::Sequence)});
  plan.key_owners = workspace.reserve({plan.keys.tiles, sizeof(varlen::Sequence)});
  plan.outcome = workspace.reserve({sizeof(varlen::Outcome)});
  plan.key_ranges = workspace.reserve({dense.queries, sizeof(Range<int>)});
  plan.bytes = workspace.bytes();
  return plan;
}

std::string describe(const TileMapPlan& plan) {
  std::string names;
  for (size_t index = 0; index < kTokenOperands.size(); ++index) {
    if (plan.copies[index])
      names.append(names.empty() ? "" : ", ").append(kTokenOperands[index]->name);
  }
  if (names.empty()) return {};
  return concatenate("copy: ", names,
                     " go through the workspace with each sequence padded to tiles of ",
                     plan.queries.tile_rows, ", because ", plan.reason, "\n");
}

}  // namespace attentile
