#include "attention/plans/latent_plan.hpp"

#include "base/failure.hpp"
#include "base/strided_copy.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

bool in_vectors(const Layout& layout, int64_t features) {
  const int64_t low_bits = (features | layout.batch[0] | layout.head | layout.row) % kVectorBytes;
  return layout.column == 1 && layout.alignment >= kVectorBytes &&
         low_bits * size_of(layout.type) % kVectorBytes == 0;
}

int64_t longest_queries(const AttentionProblem& problem) {
  return problem.has_cache() ? problem.longest_queries : problem.queries;
}

int64_t all_queries(const AttentionProblem& problem) {
  return problem.queries *
         (problem.query_layout == QueryLayout::packed ? 1 : problem.batch.count());
}

// A team reads its keys from memory once, but a block for which a task has no rows is wasted.
int choose_team_blocks(const AttentionProblem& problem, const GpuInfo& gpu) {
  constexpr int64_t kManyTiles = 24;
  const int64_t heads = problem.group_heads();
  const int64_t queries = all_queries(problem) / problem.batch.count();
  const int64_t mean_tiles = ceil_div<int64_t>(heads * queries, LatentPlan::kRows);
  // Every sequence's tiles of rows are a multiple of this.
  int64_t tiles = heads % LatentPlan::kRows == 0 ? heads / LatentPlan::kRows : 1;
  if (queries == longest_queries(problem)) tiles = mean_tiles;
  for (const int blocks : {4, 6, 2, 3, 5}) {
    const bool fills_card = gpu.multiprocessors % blocks <= gpu.multiprocessors / 32;
    if (fills_card && (tiles % blocks == 0 || mean_tiles >= kManyTiles * blocks)) return blocks;
  }
  return 1;
}

// The most keys that are sure to lie in one page, if the copy engine can follow such boxes.
int choose_box_rows(const AttentionProblem& problem) {
  constexpr int64_t kLeastRows = 8;  // the period of the swizzle
  constexpr int64_t kLongestStride = int64_t{1} << 38;
  const Layout& k = problem.layouts.k;
  for (const int64_t stride : {k.batch[0], k.head, k.row}) {
    if (stride < 0 || stride > kLongestStride) return 0;
  }
  if (problem.key_source != KeySource::pages) return LatentPlan::kKeys;
  const int64_t sizes = problem.page_size | LatentPlan::kKeys;
  const bool fits = sizes % kLeastRows == 0 && problem.pages > 0 &&
                    larger(problem.pages, problem.page_size) <= INT32_MAX;
  return fits ? static_cast<int>(sizes & -sizes) : 0;
}

}  // namespace

bool has_latent_shape(const AttentionProblem& problem) {
  const AttentionLayouts& layouts = problem.layouts;
  return problem.values_in_keys && problem.key_features >= LatentPlan::kLeastKeyFeatures &&
         problem.value_features > 0 && problem.value_features <= LatentPlan::kValueFeatures &&
         problem.keys > 0 && in_vectors(layouts.q, problem.key_features) &&
         in_vectors(layouts.k, problem.key_features) &&
         in_vectors(layouts.out, problem.value_features);
}

LatentPlan plan_latent(const AttentionProblem& problem, const GpuInfo& gpu) {
  LatentPlan plan;
  plan.team_blocks = choose_team_blocks(problem, gpu);
  plan.box_rows = choose_box_rows(problem);
  // A small slice of a card may have no room for a cluster.
  if (plan.team_blocks % 2 == 0 && plan.box_rows > 0 && gpu.multiprocessors > 16) plan.cluster = 2;

  const int64_t heads = problem.group_heads();
  const int64_t task_rows = int64_t{plan.team_blocks} * LatentPlan::kRows;
  const int64_t most_rows = heads * longest_queries(problem);
  const int64_t sequences = problem.batch.count();
  const int64_t tasks = sequences * problem.key_heads * ceil_div(most_rows, task_rows);
  const auto tiles = static_cast<int>(ceil_div<int64_t>(problem.keys, LatentPlan::kKeys));
  int64_t shares = 0;
  int64_t rooms = 0;  // for partial results
  if (problem.batch_invariant) {
    const int parts = LatentPlan::invariant_parts(static_cast<int>(heads), tiles);
    plan.may_split = parts > 1;
    plan.partial_rows =
        static_cast<int>(smaller<int64_t>(parts * most_rows, LatentPlan::kMostPartRows));
    plan.partials_by_token = problem.query_layout == QueryLayout::packed &&
                             problem.queries * heads * parts < sequences * plan.partial_rows;
    if (plan.partials_by_token) plan.partial_rows = static_cast<int>(heads * parts);
    rooms = (plan.partials_by_token ? problem.queries : sequences) * problem.key_heads;
    shares = tasks * parts;
  } else {
    plan.least_share = LatentPlan::least_share_of(most_rows);
    plan.may_split = tiles > plan.least_share;
    plan.partial_rows = static_cast<int>(smaller(most_rows, task_rows));
    shares = plan.may_split ? ceil_div<int64_t>(tasks * (tiles + 1), plan.least_share) : tasks;
  }
  plan.teams = static_cast<int>(smaller<int64_t>(gpu.multiprocessors / plan.team_blocks, shares));
  if (!problem.batch_invariant) rooms = int64_t{2} * plan.teams;

  WorkspaceLayout workspace;
  workspace.reserve({plan.blocks(), LatentPlan::kReportBytes});
  if (plan.may_split) {
    plan.partials_offset =
        workspace.reserve({rooms, plan.partial_rows, LatentPlan::kPartialPitch, sizeof(float)});
  }
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const LatentPlan& plan) {
  return concatenate(
      "kernel: cuda sm90 (latent)\ntiles: ", LatentPlan::kRows, " rows x ", LatentPlan::kKeys,
      " keys, which are also the values\nblocks: ", plan.blocks(), ", in teams of ",
      plan.team_blocks, plan.cluster > 1 ? "; pairs share their copies" : "", "\nkeys: ",
      plan.box_rows > 0 ? concatenate("copied in boxes of ", plan.box_rows, " rows") : "gathered",
      "\n");
}

}  // namespace attentile
