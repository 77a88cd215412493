#include "attention/plans/cache_plan.hpp"

#include "attention/capabilities.hpp"
#include "base/failure.hpp"
#include "base/planning.hpp"

namespace attentile {
namespace {

bool is_packed(const AttentionProblem& problem) {
  return problem.query_layout == QueryLayout::packed;
}

bool can_prefill(const AttentionProblem& problem, const GpuTarget& target) {
  return !target.decode_asked && prefill_takes(problem, target);
}

// Whether the decode kernel would end a dense call, even with full caches, before the prefill
// kernels had paid for their three launches.
bool is_small(const AttentionProblem& problem, const GpuInfo& gpu) {
  constexpr double kMostScores = 11 * 64 * 64;  // for each multiprocessor
  const auto rows =
      round_up<int64_t>(problem.queries * problem.group_heads(), DecodeTiles::kMaxRows);
  const int64_t keys =
      smaller(problem.band.left + problem.band.right + problem.queries, problem.keys);
  return work_of(problem.batch.count(), problem.query_heads / problem.group_heads(), rows, keys) <=
         kMostScores * gpu.multiprocessors;
}

// The decode kernel takes the sequences that have at most this many queries.
int64_t most_decoded(const AttentionProblem& problem, const GpuTarget& target) {
  const int64_t all = problem.longest_queries;
  if (!can_prefill(problem, target)) return all;
  const auto queries_in = [&](int64_t rows) {
    return larger<int64_t>(rows / problem.group_heads(), 1);
  };
  // The prefill kernels must then not split keys, so a few long rows would leave the card idle.
  if (problem.batch_invariant) return queries_in(64);
  if (!is_packed(problem) && is_small(problem, target.gpu)) return all;
  if (hopper_ruled_out(target) != nullptr || problem.layouts.k.type == ElementType::float8)
    return queries_in(32);
  // Hopper's prefill kernel reads 16-bit keys as fast as memory gives them. If it runs at all it
  // takes the decoding sequences too, which saves two launches and balances the card best.
  const bool mostly_decodes = is_packed(problem) && problem.queries <= 2 * problem.batch.count();
  return all <= queries_in(mostly_decodes ? DecodeTiles::kMaxRows : DecodeTiles::kWarpRows) ? all
                                                                                            : 0;
}

// The dense kernels have more shapes and the copy engine, but neither split keys nor put a group's
// heads in one tile.
bool fills_dense_tiles(const AttentionProblem& problem, const GpuInfo& gpu) {
  constexpr int64_t kTile = 128;
  constexpr int64_t kFewKeys = 1024;
  const double tiles =
      work_of(problem.batch.count(), problem.query_heads, ceil_div(problem.queries, kTile));
  return (problem.queries > 3 * kTile / 4 || problem.group_heads() == 1) &&
         (problem.keys <= kFewKeys || 4 * tiles >= 3 * gpu.multiprocessors);
}

}  // namespace

bool suits_dense_kernels(const AttentionProblem& problem, const GpuTarget& target) {
  constexpr int64_t kLeastQueries = 32;
  const AttentionLayouts& layouts = problem.layouts;
  // They would copy the whole of a float32 cache, and scan the whole of a mask or a bias.
  if (problem.queries < kLeastQueries || target.decode_asked || problem.keys == 0 ||
      is_packed(problem) || problem.batch_invariant || problem.type() == ElementType::float32 ||
      !problem.aligns_ends || layouts.key_ranges.present() || layouts.mask.present() ||
      layouts.bias.present() || decoding_is_faster(problem, target.gpu) ||
      (objection(Kernel::hopper, problem, target) &&
       objection(Kernel::portable, problem, target))) {
    return false;
  }
  return !can_prefill(problem, target) || fills_dense_tiles(problem, target.gpu);
}

GpuCachePlan plan_gpu_cache(const AttentionProblem& problem, const GpuTarget& target) {
  int64_t most = most_decoded(problem, target);
  if (!is_packed(problem) && most < problem.queries) most = 0;

  GpuCachePlan plan;
  WorkspaceLayout workspace;
  if (most < problem.longest_queries)
    plan.prefill = plan_prefill(problem, target, static_cast<int>(most), workspace);
  if (most > 0 || !plan.prefill) {
    require_kernel_takes(Kernel::decode, problem, target);
    plan.decode = plan_gpu_decode(problem, target, most);
    plan.decode_offset = workspace.reserve({plan.decode->workspace_bytes});
  }
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const GpuCachePlan& plan) {
  if (!plan.prefill) return describe(*plan.decode);
  if (!plan.decode) return describe(*plan.prefill);
  return concatenate(describe(*plan.prefill), "then: sequences of up to ",
                     plan.prefill->tiling.most_decoded, " queries are decoded",
                     plan.prefill->hopper ? ", at the same time\n" : "\n", describe(*plan.decode));
}

}  // namespace attentile
