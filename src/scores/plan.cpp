#include "scores/plan.hpp"

#include <algorithm>

#include "base/failure.hpp"
#include "base/staging.hpp"
#include "base/validation/matrix_batch.hpp"
#include "csr/scratch.hpp"

namespace attentile::scores {
namespace {

constexpr double kWorkOfOneThread = 4e5;  // in multiply-adds
constexpr int64_t kLongestGpuAxis = 1'000'000'000;

StandIn reserve(WorkspaceLayout& workspace, const MatrixItems& items, int64_t rows, int64_t pitch,
                ElementType type) {
  return {workspace.reserve({items.count(), rows, pitch, size_of(type)}),
          packed_layout(items, rows, pitch, type)};
}

const char* obstacle(const Problem& problem, Layout layout, const MatrixItems& items,
                     int64_t rows) {
  if (problem.operand_type() == ElementType::float32)
    return "float32 is split into two float16 halves";
  if (problem.feature_map != FeatureMap::none) return "the feature map is applied once";
  WorkspaceLayout unused;
  return stage_if_needed(layout, {items.batch, items.heads, rows, problem.features},
                         Staging::Direction::in, unused)
      .reason;
}

}  // namespace

CpuPlan plan_for(const Problem& problem, const CpuInfo& cpu) {
  CpuPlan plan;
  plan.instruction_set = cpu.instruction_set;
  if (!problem.multiplies()) return plan;
  const ElementType wide = wide_type(problem.type());
  const int64_t tile_keys = kCpuTileBytes / size_of(wide);
  plan.workers = workers_for(work_of(problem.rows(), problem.keys, problem.features + 8),
                             kWorkOfOneThread, cpu.threads);

  // An odd number of cache lines, so that the rows of a tile fall into different sets.
  plan.query_pitch = round_up(problem.features, tile_keys) + tile_keys / 2;
  WorkspaceLayout scratch;
  scratch.reserve({kCpuTileQueries, plan.query_pitch, size_of(wide)});
  scratch.reserve(
      {kCpuTileQueries, candidate_capacity(problem.top_k, tile_keys), 2 * size_of(wide)});
  plan.scratch_bytes = scratch.bytes();

  WorkspaceLayout workspace;
  plan.scratch_offset = workspace.reserve({plan.workers, plan.scratch_bytes});
  plan.key_items = distinct_items(problem.key_items, {problem.k.layout});
  plan.keys = reserve(workspace, plan.key_items, ceil_div(problem.keys, tile_keys),
                      problem.features * tile_keys, wide);
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

GpuPlan plan_for(const Problem& problem, const GpuTarget& target) {
  const GpuInfo& gpu = target.gpu;
  require_gpu_takes(target, "q", problem.type());
  if (std::max({problem.queries, problem.keys, problem.features}) > kLongestGpuAxis) {
    fail(Fault::unsupported, "L is ", problem.queries, ", S is ", problem.keys, " and D is ",
         problem.features, "; the limit on a GPU is ", kLongestGpuAxis);
  }
  GpuPlan plan;
  plan.hopper_objection = hopper_ruled_out(target);
  plan.tile_queries = gpu_tile_queries(problem.operand_type());
  if (!problem.multiplies()) return plan;

  WorkspaceLayout workspace;
  const bool split = problem.operand_type() == ElementType::float32;
  plan.padded_features = padded_columns(problem.features, ElementType::float16);
  const auto input = [&](const Layout& layout, const MatrixItems& items, int64_t rows) {
    GpuPlan::Input result;
    result.reason = obstacle(problem, layout, items, rows);
    if (result.reason == nullptr) return result;
    result.items = distinct_items(items, {layout});
    result.rows = reserve(workspace, result.items, rows, plan.padded_features * (split ? 2 : 1),
                          ElementType::float16);
    if (split) result.magnitudes = reserve(workspace, result.items, 1, rows, ElementType::float32);
    return result;
  };
  plan.q = input(problem.q.layout, problem.items, problem.queries);
  plan.k = input(problem.k.layout, problem.key_items, problem.keys);

  // With top_k each block has candidates of its own, so there are only as many as run at once.
  plan.tiles = problem.items.count() * ceil_div(problem.queries, plan.tile_queries);
  const int resident = gpu_resident_blocks(plan.hopper_objection == nullptr) * gpu.multiprocessors;
  plan.blocks = std::min<int64_t>(plan.tiles, problem.top_k > 0 ? resident : 1 << 30);
  if (problem.counts) plan.scan_offset = workspace.reserve({csr::kScanBlocks, 8});
  if (problem.top_k > 0) {
    plan.candidates_offset = workspace.reserve(
        {plan.blocks, plan.tile_queries, candidate_capacity(problem.top_k, kGpuTileKeys), 8});
  }
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const Problem& problem) {
  return concatenate("problem: ", name_of(problem.type()), ", batch ", problem.items.batch.count(),
                     ", Hq ", problem.items.heads, ", Hkv ", problem.key_items.heads, ", L ",
                     problem.queries, ", S ", problem.keys, ", D ", problem.features,
                     "\noptions: scale ", problem.scale * problem.second_scale, ", feature map ",
                     name_of(problem.feature_map), problem.causal ? ", causal" : "",
                     problem.top_k > 0 ? concatenate(", top ", problem.top_k)
                                       : concatenate(", above ", problem.threshold),
                     "\n");
}

std::string describe(const CpuPlan& plan) {
  return concatenate("kernel: ", name_of(plan.instruction_set), "\ntiles: ", kCpuTileQueries,
                     " queries\nthreads: ", plan.workers, "\n");
}

std::string describe(const GpuPlan& plan) {
  std::string text =
      concatenate(describe_gpu_family(plan.hopper_objection), "tiles: ", plan.tile_queries,
                  " queries x ", kGpuTileKeys, " keys, blocks ", plan.blocks, "\n");
  if (plan.q.reason != nullptr) text += describe_copy("q", plan.q.reason);
  if (plan.k.reason != nullptr) text += describe_copy("k", plan.k.reason);
  return text;
}

}  // namespace attentile::scores
