#include "attention/sparse/latent_plan.hpp"

#include "base/failure.hpp"

namespace attentile {
namespace {

constexpr int64_t kMostPositions = 1 << 22;  // of a list
constexpr int64_t kMostRowBlocks = 1 << 28;  // of a launch
constexpr int64_t kParkedTileBytes = 2 * LatentPlan::kRows * LatentPlan::kKeys * 2;
constexpr int64_t kMostParkedBytes = 1 << 30;

int64_t tiles_of(const SparseAttentionProblem& problem) {
  return ceil_div<int64_t>(list_positions(problem), LatentPlan::kKeys);
}

int64_t row_blocks_of(const SparseAttentionProblem& problem) {
  return ceil_div<int64_t>(problem.group_heads(), LatentPlan::kRows);
}

// Each query counts as having a list of its own.
int64_t lists_of(const SparseAttentionProblem& problem, int64_t items) {
  return items * problem.dense.queries * (problem.dense.query_heads / problem.group_heads());
}

bool has_key_gradients(const AttentionProblem& problem) {
  return problem.layouts.grad_k.present() || problem.layouts.grad_v.present();
}

// The call without what the lists' loader and the passes around the kernels see to.
AttentionProblem as_latent_attention(AttentionProblem problem) {
  problem.pass = Pass::forward;
  problem.batch = {};
  problem.layouts.key_ranges = problem.layouts.mask = problem.layouts.grad_sinks = {};
  return problem;
}

ListedForwardPlan plan_forward(const SparseAttentionProblem& problem, const GpuInfo& gpu, int lists,
                               WorkspaceLayout& workspace) {
  constexpr int kMostTeamBlocks = 4;
  ListedForwardPlan plan;
  plan.own_values = !problem.dense.values_in_keys;
  const auto row_blocks = static_cast<int>(row_blocks_of(problem));
  if (row_blocks <= smaller(kMostTeamBlocks, gpu.multiprocessors)) plan.team_blocks = row_blocks;
  plan.list_tasks = row_blocks / plan.team_blocks;
  plan.task_units = static_cast<int>(tiles_of(problem)) + 1;
  plan.partial_rows = static_cast<int>(
      smaller<int64_t>(problem.group_heads(), int64_t{plan.team_blocks} * LatentPlan::kRows));

  // Only the last round of tasks is cut, and only if that saves more than it costs. Cutting costs
  // twice as much where teams get parts of two tasks, so equal parts of each are often faster.
  const int most_teams = gpu.multiprocessors / plan.team_blocks;
  const int tasks = lists * plan.list_tasks;
  const int last_tasks = larger(tasks % most_teams, 1);
  plan.share = larger(ceil_div(last_tasks * plan.task_units, most_teams),
                      LatentPlan::least_share_of(plan.partial_rows));
  const auto cutting = static_cast<int>(LatentPlan::cutting_units(plan.share));
  const int parts = smaller(most_teams / last_tasks, ceil_div(plan.task_units, plan.share));
  const int part_units = ceil_div(plan.task_units, parts);
  const int whole_units = plan.task_units;
  if (part_units <= plan.share + (parts > 1 ? 1 : 2) * cutting) {
    plan.share = part_units;
    plan.task_units = parts * part_units;
  }
  const bool cuts = tasks % most_teams > 0 && whole_units > plan.share + cutting;
  plan.whole_tasks = cuts ? tasks - last_tasks : tasks;
  plan.cut_units = (tasks - plan.whole_tasks) * plan.task_units;
  plan.teams = smaller(larger(plan.whole_tasks, ceil_div(plan.cut_units, plan.share)), most_teams);

  plan.reports_offset = workspace.reserve({plan.blocks(), LatentPlan::kReportBytes});
  if (plan.cut_units > 0) {
    plan.partials_offset = workspace.reserve(
        {2, plan.teams, plan.partial_rows, LatentPlan::kPartialPitch, sizeof(float)});
  }
  return plan;
}

// Each chunk takes the sums from memory and back, so it grows with them. Its blocks of the first
// kernel are whole waves if possible.
int64_t count_chunk_lists(const AttentionProblem& problem, const GpuInfo& gpu,
                          const ListedBackwardPlan& plan, int64_t list_bytes) {
  constexpr int64_t kLeastBytesPerMultiprocessor = 2 << 20;
  const int64_t sum_bytes =
      problem.keys * (problem.key_features + problem.value_features) * int64_t{sizeof(float)};
  const int64_t bytes = smaller(
      larger(kLeastBytesPerMultiprocessor * gpu.multiprocessors, 2 * sum_bytes), kMostParkedBytes);
  const int64_t waves =
      larger<int64_t>(bytes / (gpu.multiprocessors * list_bytes / plan.row_blocks), 1);
  return clamped<int64_t>(waves * gpu.multiprocessors / plan.row_blocks, 1,
                          kMostParkedBytes / list_bytes);
}

// The same part of each sorted list has about the same keys, and a slab of their sums should fit in
// the L2 cache with room to spare. Parts also let a few lists fill the card.
int count_list_parts(const AttentionProblem& problem, const GpuInfo& gpu,
                     const ListedBackwardPlan& plan) {
  constexpr int kLeastTiles = 8;  // for loading the slab of Q to be worth it
  constexpr int kMostParts = 64;
  const int64_t slab_bytes =
      problem.keys * ListedBackwardPlan::kSlabColumns * int64_t{sizeof(float)};
  const int64_t for_cache = ceil_div<int64_t>(slab_bytes, larger<int64_t>(gpu.l2_bytes / 3, 1));
  const int64_t for_card = 4 * gpu.multiprocessors / (int64_t{plan.slabs()} * plan.chunk_lists);
  return static_cast<int>(clamped<int64_t>(larger(for_cache, for_card), 1,
                                           clamped(plan.tiles / kLeastTiles, 1, kMostParts)));
}

ListedBackwardPlan plan_backward(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                 int lists, SparseCommonPlan& common, WorkspaceLayout& workspace) {
  const AttentionProblem& dense = problem.dense;
  const auto slabs = [](const Layout& gradient, int64_t features) {
    return gradient.present()
               ? ceil_div(static_cast<int>(features), ListedBackwardPlan::kSlabColumns)
               : 0;
  };
  ListedBackwardPlan plan;
  plan.own_values = !dense.values_in_keys;
  plan.lists = plan.chunk_lists = lists;
  plan.row_blocks = static_cast<int>(row_blocks_of(problem));
  plan.tiles = static_cast<int>(tiles_of(problem));
  plan.key_slabs = slabs(dense.layouts.grad_k, dense.key_features);
  plan.value_slabs = slabs(dense.layouts.grad_v, dense.value_features);
  if (plan.slabs() == 0) return plan;

  const int64_t list_bytes = int64_t{plan.row_blocks} * plan.tiles * kParkedTileBytes;
  plan.chunk_lists =
      static_cast<int>(smaller<int64_t>(count_chunk_lists(dense, gpu, plan, list_bytes), lists));
  common.sums_keys = true;
  if (dense.deterministic) {
    KeyTermsPlan& terms = plan.terms.emplace(plan_key_terms(problem, gpu, common, workspace));
    terms.wave_lists = smaller<int64_t>(terms.wave_lists, plan.chunk_lists);
    plan.chunk_lists -= static_cast<int>(plan.chunk_lists % terms.wave_lists);
  } else {
    plan.list_parts = count_list_parts(dense, gpu, plan);
    plan.sorted_offset =
        workspace.reserve({plan.chunk_lists, list_positions(problem), sizeof(int32_t)});
  }
  plan.parked_offset = workspace.reserve({plan.chunk_lists, list_bytes});
  return plan;
}

}  // namespace

Objection latent_objection(const SparseAttentionProblem& problem, const GpuTarget& target) {
  const AttentionProblem& dense = problem.dense;
  if (dense.key_features < LatentPlan::kLeastKeyFeatures || dense.value_features == 0)
    return Objection("the keys have at most 256 features, or the values have none");
  if (Objection found = objection(Kernel::latent, as_latent_attention(dense), target)) return found;
  const int64_t heads = problem.group_heads();
  if (heads > 1 && (dense.layouts.mask.head != 0 || dense.layouts.key_ranges.head != 0))
    return Objection("the mask or key_ranges differ between heads that share a list");
  if (list_positions(problem) > kMostPositions) return Objection("a list has more than 2^22 keys");
  if (dense.batch.count() > kMostRowBlocks / (lists_of(problem, 1) * row_blocks_of(problem)))
    return Objection("the call has too many lists");
  if (has_key_gradients(dense)) {
    // Each row of the terms must come from one block.
    if (dense.deterministic && (problem.lists.block_queries > 1 ||
                                row_blocks_of(problem) > ListedBackwardPlan::kSlabRowBlocks)) {
      return Objection("the call is deterministic, and queries or over 128 heads share a list");
    }
    if (row_blocks_of(problem) * tiles_of(problem) > kMostParkedBytes / kParkedTileBytes)
      return Objection("the weights of one list would take more than 1 GB");
  }
  // Kernels that take many queries at once would load each key far fewer times.
  const int64_t few_heads = dense.pass == Pass::forward ? 8 : 16;
  if (target.forced_family != "sm90" && heads < few_heads && problem.lists.block_queries > 1)
    return Objection("few heads share a list, and several queries do");
  return {};
}

ListedLatentPlan plan_listed_latent(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                    SparseCommonPlan& common, WorkspaceLayout& workspace) {
  const auto lists = static_cast<int>(lists_of(problem, common.dense.items));
  if (problem.dense.pass == Pass::forward) return plan_forward(problem, gpu, lists, workspace);
  return plan_backward(problem, gpu, lists, common, workspace);
}

std::string describe(const ListedLatentPlan& plan) {
  const std::string kernel = concatenate("kernel: cuda sm90 (latent)\ntiles: ", LatentPlan::kRows,
                                         " heads x ", LatentPlan::kKeys, " listed keys\n");
  if (const auto* const forward = std::get_if<ListedForwardPlan>(&plan)) {
    return concatenate(kernel, "blocks: ", forward->blocks(), ", in teams of ",
                       forward->team_blocks,
                       forward->cut_units > 0 ? "; the last lists are split" : "", "\n");
  }
  const auto& backward = std::get<ListedBackwardPlan>(plan);
  return concatenate(kernel, "chunks: ", ceil_div(backward.lists, backward.chunk_lists), ", of ",
                     backward.chunk_lists, " lists",
                     backward.list_parts > 1 ? ", each in several parts" : "", "\n",
                     backward.terms ? "dK and dV: summed in the order of the lists\n" : "");
}

}  // namespace attentile
