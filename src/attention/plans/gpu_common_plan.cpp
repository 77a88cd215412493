#include "attention/plans/gpu_common_plan.hpp"

#include <algorithm>
#include <numeric>

#include "attention/dropout.hpp"
#include "attention/geometry.hpp"
#include "attention/packed/tile_map.hpp"
#include "attention/query_block.hpp"
#include "attention/query_record.hpp"
#include "base/planning.hpp"

namespace attentile {
namespace {

int longest_axis(const BatchShape& batch) {
  return static_cast<int>(std::max_element(batch.sizes, batch.sizes + batch.axes) - batch.sizes);
}

std::optional<ScanPlan> plan_scan(const Layout& layout, const AttentionProblem& problem,
                                  const CommonGpuPlan& plan, WorkspaceLayout& workspace) {
  if (!layout.present() || problem.keys == 0) return {};
  ScanPlan scan;
  if (layout.batch[plan.batch_axis] != 0) scan.items = plan.items;
  if (layout.head != 0) scan.heads = problem.query_heads;
  if (layout.row != 0) scan.rows = problem.queries;
  if (layout.column != 0) scan.columns = problem.keys;
  scan.cells_offset =
      workspace.reserve({scan.items, scan.heads, scan.cell_rows(), scan.cell_columns()});
  scan.bounding_ranges_offset =
      workspace.reserve({scan.items, scan.heads, scan.rows, sizeof(Range<int>)});
  if (layout.type == ElementType::boolean) {
    scan.bits_offset =
        workspace.reserve({scan.items, scan.heads, scan.rows, scan.words(), sizeof(uint32_t)});
  }
  return scan;
}

// A block sums over all the query heads of a key head, unless that leaves the card idle.
int64_t count_head_groups(const AttentionProblem& problem, int64_t items, const GpuInfo& gpu) {
  constexpr int64_t kTypicalTileKeys = 128;
  const int64_t fewest = std::lcm(problem.key_heads, problem.value_heads);
  const int64_t tiles =
      items * count_tiles(problem, larger<int64_t>(problem.keys, 1), kTypicalTileKeys);
  const int64_t wanted = int64_t{gpu.multiprocessors} * (has_uneven_tiles(problem) ? 6 : 3) / 4;
  int64_t groups = fewest;
  while (groups < problem.query_heads &&
         (groups * tiles < wanted || problem.query_heads % groups != 0)) {
    groups += fewest;
  }
  return groups;
}

void plan_exact_route(const AttentionProblem& problem, const GpuInfo& gpu, CommonGpuPlan& plan,
                      WorkspaceLayout& workspace) {
  plan.exact_blocks = gpu.multiprocessors * CommonGpuPlan::kExactBlocksPerMultiprocessor;
  plan.alarm_offset = workspace.reserve({sizeof(uint64_t)});
  if (problem.pass == Pass::forward) return;
  const int64_t items = problem.batch.count();
  const auto groups = ceil_div<int64_t>(problem.queries, QueryRecord::kGroup);
  plan.records_offset =
      workspace.reserve({items, problem.query_heads, problem.queries, sizeof(QueryRecord)});
  plan.group_keys_offset =
      workspace.reserve({items, problem.query_heads, groups, sizeof(Range<int>)});
  if (problem.layouts.grad_alibi_slopes.present()) {
    plan.slope_shares_offset =
        workspace.reserve({items, problem.query_heads, problem.queries, sizeof(double)});
  }
}

}  // namespace

int64_t ScanPlan::cell_rows() const { return ceil_div<int64_t>(rows, Scan::kCell); }
int64_t ScanPlan::cell_columns() const { return ceil_div<int64_t>(columns, Scan::kCell); }

int64_t count_tiles(const AttentionProblem& problem, int64_t tokens, int64_t tile_rows) {
  if (problem.packed_sequences == 0) return ceil_div(tokens, tile_rows);
  const int64_t map_rows = problem.pass == Pass::forward ? tile_rows : kPackedTileRows;
  return varlen::most_tiles(tokens, problem.packed_sequences, map_rows) * (map_rows / tile_rows);
}

bool follows_tile_map(const AttentionProblem& problem, int64_t tile_rows) {
  return problem.packed_sequences == 0 || problem.pass == Pass::forward ||
         kPackedTileRows % tile_rows == 0;
}

bool has_room_for_query_sums(const AttentionProblem& problem) {
  return problem.queries >= problem.packed_sequences * QueryBlock::kQueries;
}

bool has_uneven_tiles(const AttentionProblem& problem) {
  const AttentionOperands<Layout>& layouts = problem.layouts;
  return problem.band.bounded() || layouts.key_ranges.present() || layouts.mask.present() ||
         layouts.bias.present() || problem.packed_sequences > 0;
}

CommonGpuPlan plan_common_passes(const AttentionProblem& problem, const GpuTarget& target,
                                 WorkspaceLayout& workspace) {
  const AttentionOperands<Layout>& layouts = problem.layouts;
  CommonGpuPlan plan;
  plan.batch_axis = longest_axis(problem.batch);
  plan.items = problem.batch.sizes[plan.batch_axis];
  plan.hopper = hopper_ruled_out(target) == nullptr;
  plan.mask_scan = plan_scan(layouts.mask, problem, plan, workspace);
  plan.bias_scan = plan_scan(layouts.bias, problem, plan, workspace);
  plan_exact_route(problem, target.gpu, plan, workspace);
  return plan;
}

void plan_backward_preparation(const AttentionProblem& problem, const GpuInfo& gpu,
                               CommonGpuPlan& plan, WorkspaceLayout& workspace) {
  plan.head_groups = count_head_groups(problem, plan.items, gpu);
  static_assert(kPackedTileRows == 2 * QueryBlock::kQueries);
  plan.blocks_per_head = 2 * count_tiles(problem, problem.queries, kPackedTileRows);
  const int64_t blocks = plan.items * problem.query_heads * plan.blocks_per_head;
  plan.query_blocks_offset = workspace.reserve({blocks, sizeof(QueryBlock)});
  plan.counters_offset = workspace.reserve({CommonGpuPlan::kCounters, sizeof(int32_t)});
  if (problem.dropout_p > 0) {
    plan.dropout_rows_offset =
        workspace.reserve({blocks, QueryBlock::kQueries, sizeof(DropoutRow<uint32_t>)});
  }
  if (problem.layouts.grad_sinks.present()) {
    plan.sink_sums_offset = workspace.reserve({problem.query_heads, sizeof(float)});
  }
}

void reserve_query_sums(const AttentionProblem& problem, int64_t query_bytes, CommonGpuPlan& plan,
                        WorkspaceLayout& workspace) {
  plan.query_sum_bytes_per_block = QueryBlock::kQueries * query_bytes;
  plan.query_sums_offset = workspace.reserve(
      {plan.items, problem.query_heads, plan.blocks_per_head, plan.query_sum_bytes_per_block});
}

}  // namespace attentile
