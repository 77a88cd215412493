#include "attention/packed/plan.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "attention/plan.hpp"
#include "base/failure.hpp"
#include "base/strided_copy.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

using Layouts = AttentionOperands<Layout>;

// Every GPU kernel's tiles divide this, but for Hopper's forward tiles of 192 or 256 queries.
constexpr int64_t kTileRows = kPackedTileRows;
// Dropout is drawn by row, so its tile map must suit every kernel of both passes.
constexpr int64_t kDropoutTileRows = 384;
constexpr int64_t kMaxRows = int64_t{1} << 30;

struct Arrangement {
  int64_t tile_rows = kTileRows;
  bool queries_in_place = false;
  bool keys_in_place = false;
  std::string reason;
};

class TileMapPlanner {
 public:
  TileMapPlanner(const VarlenProblem& problem, Arrangement arrangement)
      : problem_(problem), given_(problem.tokens), how_(std::move(arrangement)) {}

  TileMapPlan plan() {
    plan_.reason = how_.reason;
    plan_.queries = side(given_.queries, problem_.longest_queries, how_.queries_in_place);
    plan_.keys = side(given_.keys, problem_.longest_keys, how_.keys_in_place);
    plan_.dense = given_;
    plan_.dense.queries = dense_rows(plan_.queries);
    plan_.dense.keys = dense_rows(plan_.keys);
    describe_geometry();
    describe_alibi();
    describe_slope_gradient();
    move_operands();

    plan_.sequences = workspace_.reserve({problem_.sequences, sizeof(varlen::Sequence)});
    plan_.query_owners = workspace_.reserve({plan_.queries.tiles, sizeof(varlen::Sequence)});
    plan_.key_owners = workspace_.reserve({plan_.keys.tiles, sizeof(varlen::Sequence)});
    plan_.outcome = workspace_.reserve({sizeof(varlen::Outcome)});
    plan_.key_ranges = workspace_.reserve({plan_.dense.queries, sizeof(Range<int>)});
    plan_.bytes = workspace_.bytes();
    return std::move(plan_);
  }

 private:
  varlen::SideShape side(int64_t tokens, int64_t longest, bool in_place) const {
    const int64_t tile_rows = how_.tile_rows;
    const int64_t tiles = varlen::most_tiles(tokens, problem_.sequences, tile_rows);
    if (tiles * tile_rows > kMaxRows) {
      fail(Fault::unsupported, "padded to ", tile_rows, " tokens, the sequences have ",
           tiles * tile_rows, " in all; the limit is 2^30");
    }
    return {static_cast<int>(tokens), static_cast<int>(longest), static_cast<int>(tile_rows),
            static_cast<int>(tiles), in_place};
  }

  static int64_t dense_rows(const varlen::SideShape& side) {
    return side.in_place ? side.tokens : int64_t{side.tiles} * side.tile_rows;
  }

  // Key ranges hold all the masking. Positions remain only for ALiBi.
  void describe_geometry() {
    AttentionProblem& dense = plan_.dense;
    dense.layouts.key_ranges = {
        .type = ElementType::int32, .alignment = kVectorBytes, .row = 2, .column = 1};
    dense.band = {};
    const bool has_offsets = given_.layouts.query_offsets.present();
    // If queries and keys share their rows, a band spares the backward kernels a search of all
    // queries for those that see a tile of keys.
    if (problem_.shares_offsets && !how_.queries_in_place && !how_.keys_in_place && !has_offsets &&
        given_.query_offset == 0) {
      dense.band = {std::min(given_.band.left, problem_.longest_keys),
                    std::min(given_.band.right, problem_.longest_keys)};
    }
  }

  void describe_alibi() {
    Layouts& layouts = plan_.dense.layouts;
    layouts.query_offsets = {};
    if (!layouts.alibi_slopes.present()) return;
    const int64_t rows = plan_.dense.queries;
    layouts.query_offsets = {.type = ElementType::int32, .alignment = kVectorBytes, .row = 1};
    plan_.row_offsets = workspace_.reserve({rows, sizeof(int32_t)});
    if (layouts.alibi_slopes.batch[0] == 0) return;
    const ElementType type = layouts.alibi_slopes.type;
    const int64_t heads = given_.query_heads;
    layouts.alibi_slopes = {.type = type, .alignment = kVectorBytes, .head = 1, .row = heads};
    plan_.row_slopes = workspace_.reserve({rows, heads, size_of(type)});
  }

  // If each sequence has its own, the dense problem gives every row's share of it.
  void describe_slope_gradient() {
    Layout& gradient = plan_.dense.layouts.grad_alibi_slopes;
    if (gradient.batch[0] == 0) return;
    const ElementType type = wide_type(given_.type());
    const int64_t heads = gradient.head == 0 ? 1 : given_.query_heads;
    gradient = {.type = type, .alignment = kVectorBytes, .head = heads > 1 ? 1 : 0, .row = heads};
    plan_.row_slope_gradients = workspace_.reserve({plan_.dense.queries, heads, size_of(type)});
  }

  void move_operands() {
    const bool forward = given_.pass == Pass::forward;
    const int64_t heads = given_.query_heads;
    const Matrix queries{false, heads, given_.key_features};
    const Matrix outputs{false, heads, given_.value_features};
    const Matrix keys{true, given_.key_heads, given_.key_features};
    const Matrix values{true, given_.value_heads, given_.value_features};
    move("q", &Layouts::q, &AttentionData::q, queries, false);
    move("k", &Layouts::k, &AttentionData::k, keys, false);
    move("v", &Layouts::v, &AttentionData::v, values, false);
    move("out", &Layouts::out, &AttentionData::out, outputs, forward);
    move("lse", &Layouts::lse, &AttentionData::lse, {false, heads, 1, 0}, true);
    move("row_stats", &Layouts::row_stats, &AttentionData::row_stats, {false, heads, 2, 1},
         forward);
    move("the gradient of out", &Layouts::grad_out, &AttentionData::grad_out, outputs, false);
    move("the gradient of lse", &Layouts::grad_lse, &AttentionData::grad_lse, {false, heads, 1},
         false);
    move("the gradient of q", &Layouts::grad_q, &AttentionData::grad_q, queries, true);
    move("the gradient of k", &Layouts::grad_k, &AttentionData::grad_k, keys, true);
    move("the gradient of v", &Layouts::grad_v, &AttentionData::grad_v, values, true);
  }

  struct Matrix {
    bool of_keys;
    int64_t heads;
    int64_t columns;
    int logarithm = -1;
  };

  void move(const char* name, Layout Layouts::*field, void* AttentionData::*data,
            const Matrix& matrix, bool is_result) {
    const Layout& packed = given_.layouts.*field;
    const varlen::SideShape& side = matrix.of_keys ? plan_.keys : plan_.queries;
    if (!packed.present() || (side.in_place && !is_result)) return;
    const int64_t element = size_of(packed.type);
    const bool in_vectors =
        matrix.logarithm < 0 && packed.column == 1 && packed.alignment == kVectorBytes &&
        (matrix.columns | packed.row | packed.head) * element % kVectorBytes == 0;
    const int64_t unit = in_vectors ? kVectorBytes : element;
    MovedOperand operand{name,
                         data,
                         {.token_bytes = packed.row * element,
                          .head_bytes = packed.head * element,
                          .unit_stride_bytes = packed.column * unit,
                          .unit_bytes = static_cast<int>(unit),
                          .units = static_cast<int>(matrix.columns * element / unit),
                          .heads = static_cast<int>(matrix.heads),
                          .logarithm = matrix.logarithm,
                          .of_keys = matrix.of_keys},
                         is_result,
                         side.in_place,
                         0};
    if (!side.in_place) {
      const int64_t row = matrix.heads * matrix.columns;
      operand.offset = workspace_.reserve({side.tiles, side.tile_rows, row, element});
      plan_.dense.layouts.*field = {.type = packed.type,
                                    .alignment = kVectorBytes,
                                    .head = matrix.columns,
                                    .row = row,
                                    .column = 1};
    }
    plan_.operands.push_back(operand);
  }

  const VarlenProblem& problem_;
  const AttentionProblem& given_;
  Arrangement how_;
  WorkspaceLayout workspace_;
  TileMapPlan plan_;
};

// What dropout asks of the tile map on every device. The reason is empty without it.
Arrangement arrangement_for_options(const VarlenProblem& problem) {
  if (problem.tokens.dropout_p == 0) return {};
  return {.tile_rows = kDropoutTileRows, .reason = "dropout is drawn by row"};
}

// The CPU kernels ignore every hidden key, whatever it holds, so their tiles may span sequences.
CpuVarlenPlan plan_cpu(const VarlenProblem& problem, const CpuInfo& cpu) {
  Arrangement how = arrangement_for_options(problem);
  how.queries_in_place = how.keys_in_place = how.reason.empty();
  TileMapPlan packed_map = TileMapPlanner(problem, how).plan();
  const CpuAttentionPlan dense = plan_cpu_attention(packed_map.dense, cpu);
  return {std::move(packed_map), dense};
}

GpuVarlenPlan plan_gpu(const VarlenProblem& problem, const GpuTarget& target) {
  Arrangement how = arrangement_for_options(problem);
  if (how.reason.empty()) {
    how.reason = target.forced_family == "sm80"
                     ? "ATTENTILE_KERNEL is sm80"
                     : hopper_packed_objection(problem.tokens, target.gpu);
    if (problem.sequences == 0) how.reason = "there is no sequence";
    how.queries_in_place = how.reason.empty();
    // Going forward, kernels zero whatever lies outside a tile's key ranges.
    how.keys_in_place = how.reason.empty() || problem.tokens.pass == Pass::forward;
  }
  // The kernel's tiles must divide the tile map's, and may change with them.
  while (true) {
    TileMapPlan packed_map = TileMapPlanner(problem, how).plan();
    if (how.queries_in_place) packed_map.dense.packed_sequences = problem.sequences;
    GpuAttentionPlan dense = plan_gpu_attention(packed_map.dense, target.gpu, target.forced_family);
    const auto& hopper = dense.hopper;
    const int64_t queries = hopper && hopper->forward ? queries_in_tile(*hopper->forward) : 1;
    if (how.tile_rows % queries == 0) return {std::move(packed_map), std::move(dense)};
    how.tile_rows = how.tile_rows == kTileRows ? queries : std::lcm(how.tile_rows, queries);
  }
}

}  // namespace

std::variant<CpuVarlenPlan, GpuVarlenPlan> plan_call(const VarlenProblem& problem,
                                                     const Target& target) {
  if (const auto* cpu = std::get_if<CpuInfo>(&target)) return plan_cpu(problem, *cpu);
  return plan_gpu(problem, std::get<GpuTarget>(target));
}

std::string describe(const VarlenProblem& problem) {
  return concatenate(describe(problem.tokens), "sequences: ", problem.sequences, ", of at most ",
                     problem.longest_queries, " queries and ", problem.longest_keys, " keys\n");
}

std::string describe(const TileMapPlan& plan) {
  std::string names;
  for (const MovedOperand& operand : plan.operands) {
    if (!operand.in_place) names.append(names.empty() ? "" : ", ").append(operand.name);
  }
  if (names.empty()) return {};
  return concatenate("copy: ", names,
                     " go through the workspace with each sequence padded to tiles of ",
                     plan.queries.tile_rows, ", because ", plan.reason, "\n");
}

}  // namespace attentile
