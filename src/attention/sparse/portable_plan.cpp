#include "attention/sparse/portable_plan.hpp"

#include <climits>

#include "attention/plans/portable_tiles.hpp"
#include "base/failure.hpp"
#include "base/planning.hpp"

namespace attentile {
namespace {

constexpr int64_t kRows = GatherBlock::kRows;

class Planner {
 public:
  Planner(const SparseAttentionProblem& problem, const GpuInfo& gpu, SparseCommonPlan& common,
          WorkspaceLayout& workspace)
      : problem_(problem),
        dense_(problem.dense),
        gpu_(gpu),
        common_(common),
        workspace_(workspace),
        lists_(count_lists(problem, common)),
        matrices_(lists_ / problem.query_blocks()) {}

  ListLaunch list_launch(SparseKernel kernel) {
    ListLaunch launch;
    launch.block = block_for(kernel, list_rows(problem_));
    launch.tiling = {problem_, launch.block.kept_rows()};
    const double blocks = require_few_blocks(work_of(lists_, launch.tiling.row_tiles));
    if (kernel == SparseKernel::forward) split_lists(launch);
    lay_out_stages(launch.block, kernel, blocks * launch.tiling.splits);
    return launch;
  }

  KeyLaunch key_launch() {
    const KeyLaunch of_blocks = key_tiles(problem_.lists.block_keys);
    if (problem_.lists.block_keys < kRows && problem_.lists.entries > 0) {
      const KeyLaunch of_lists = key_tiles(list_positions(problem_));
      if (cost_by_lists(of_lists) < cost_by_blocks(of_blocks)) return by_lists(of_lists);
    }
    return by_blocks(of_blocks);
  }

 private:
  static double require_few_blocks(double blocks) {
    if (blocks <= INT_MAX) return blocks;
    fail(Fault::unsupported, "a kernel would have ", blocks, " tiles; the limit is 2^31 - 1");
  }

  static int tiles_of(const GatherBlock& block, int64_t rows) {
    return static_cast<int>(ceil_div<int64_t>(rows, block.kept_rows()));
  }

  int64_t resident_blocks(const GatherBlock& block, SparseKernel kernel) const {
    return int64_t{gpu_.multiprocessors} *
           larger(GatherBlock::most_warps(kernel) / block.warps(), 1);
  }

  // With the fewest slabs that still cover the kept rows in the fewest tiles.
  GatherBlock block_for(SparseKernel kernel, int64_t kept_rows) const {
    const auto panels = [&](int64_t features) {
      return static_cast<int>(ceil_div<int64_t>(features * size_of(dense_.type()), kPanelRowBytes));
    };
    GatherBlock block;
    block.key_panels = panels(dense_.key_features);
    block.value_panels = panels(dense_.value_features);
    block.slices = ceil_div(panels(dense_.most_features()), GatherBlock::kSlicePanels);
    const int64_t most =
        clamped(GatherBlock::most_warps(kernel) / block.slices, 1, GatherBlock::kMostSlabs);
    const int64_t slabs = ceil_div(kept_rows, kRows);
    block.slabs = static_cast<int>(ceil_div(slabs, ceil_div(slabs, most)));
    return block;
  }

  // More than two stages only where they keep no block off its multiprocessor.
  void lay_out_stages(GatherBlock& block, SparseKernel kernel, double blocks) const {
    constexpr int kReservedBytes = 1024;  // by the driver, for each block
    const bool keeps_keys = kernel == SparseKernel::key_gradients;
    const int key_bytes = block.key_panels * GatherBlock::kPanelBytes;
    const bool one_tensor = dense_.values_in_keys && !keeps_keys;
    block.value_offset = one_tensor ? 0 : key_bytes;
    block.facts_offset =
        key_bytes + (one_tensor ? 0 : block.value_panels * GatherBlock::kPanelBytes);
    block.stage_bytes = block.facts_offset + (keeps_keys ? GatherBlock::kFactBytes : 0);
    const int products = kernel == SparseKernel::forward ? 1 : 2;
    constexpr int kScoreBytes = kRows * kRows * sizeof(float);
    const int exchange_bytes = block.slices > 1 ? block.warps() * products * kScoreBytes : 0;

    const auto stages_in = [&](int64_t bytes) {
      return (bytes - exchange_bytes - GatherBlock::kOwnBytes) / block.stage_bytes;
    };
    const int64_t together = smaller(resident_blocks(block, kernel), static_cast<int64_t>(blocks));
    const int64_t share =
        gpu_.shared_memory_bytes / ceil_div<int64_t>(together, gpu_.multiprocessors);
    const auto wanted =
        clamped<int64_t>(stages_in(share - kReservedBytes), 2, GatherBlock::kMostStages);
    block.stages = static_cast<int>(smaller(wanted, stages_in(kPortableLeastSharedBytes)));
    block.exchange_offset = block.stages * block.stage_bytes;
    block.own_offset = block.exchange_offset + exchange_bytes;
  }

  // Into enough parts to fill the card twice, while a part reads more than it writes.
  void split_lists(ListLaunch& launch) {
    constexpr int64_t kLeastKeysPerSlab = 64;
    const int64_t wanted = ceil_div(2 * resident_blocks(launch.block, SparseKernel::forward),
                                    lists_ * launch.tiling.row_tiles);
    const int64_t most = list_positions(problem_) / (kLeastKeysPerSlab * launch.block.slabs);
    launch.tiling.split(problem_, common_, smaller(wanted, most), kRows, workspace_);
  }

  KeyLaunch key_tiles(int64_t keys) const {
    KeyLaunch launch;
    launch.block = block_for(SparseKernel::key_gradients, keys);
    launch.key_tiles = tiles_of(launch.block, keys);
    return launch;
  }

  // Costs count gathered rows. A slab's products take about 0.4 of the time that gathering does.
  static double cost_of_tiles(const KeyLaunch& launch, double tiles, double passing_rows) {
    constexpr double kStartRows = 48;
    return launch.key_tiles * (tiles * kStartRows + passing_rows) *
           larger(1.0, 0.4 * launch.block.slabs);
  }

  double cost_by_blocks(const KeyLaunch& launch) const {
    return cost_of_tiles(launch, work_of(matrices_, problem_.key_blocks()),
                         work_of(lists_, problem_.lists.entries, list_rows(problem_)));
  }

  // A row of sums has twice the bytes of a gathered one, and is zeroed and read once. An atomic
  // addition counts as two accesses, and a term that passes through the workspace as four.
  double cost_by_lists(const KeyLaunch& launch) const {
    const double accesses =
        work_of(lists_, list_positions(problem_), dense_.deterministic ? 4 : 2) +
        work_of(common_.dense.items, dense_.key_heads, dense_.keys, 2);
    return cost_of_tiles(launch, work_of(lists_),
                         work_of(lists_, round_up(list_rows(problem_), kRows))) +
           2 * accesses;
  }

  KeyLaunch by_lists(KeyLaunch launch) {
    common_.sums_keys = true;
    if (dense_.deterministic) launch.terms = plan_key_terms(problem_, gpu_, common_, workspace_);
    lay_out_stages(launch.block, SparseKernel::key_gradients, work_of(lists_, launch.key_tiles));
    return launch;
  }

  // Some blocks of keys, such as the first, may be in every list. Pieces keep any one block of
  // threads to a small part of the whole time.
  KeyLaunch by_blocks(KeyLaunch launch) {
    constexpr int64_t kPiecesPerResidentBlock = 8;
    constexpr int64_t kLeastPieceRows = 1024;
    // A piece is summed in one float32 number, whose roundings a float32 result would show.
    const int64_t most_piece_rows = dense_.type() == ElementType::float32 ? 1 << 14 : 1 << 29;
    common_.reads_inverse_lists = true;
    const int64_t rows = list_rows(problem_);
    const int64_t entries = problem_.query_blocks() * problem_.lists.entries;
    const double even = work_of(matrices_, entries, launch.key_tiles, rows) /
                        work_of(kPiecesPerResidentBlock,
                                resident_blocks(launch.block, SparseKernel::key_gradients));
    const auto piece_rows =
        static_cast<int64_t>(clamped(even, work_of(kLeastPieceRows), work_of(most_piece_rows)));
    launch.piece_entries = static_cast<int>(larger<int64_t>(piece_rows / rows, 1));
    const int64_t pieces = entries / launch.piece_entries;
    const int64_t slots = pieces > 1 ? pieces : 0;
    const double blocks =
        require_few_blocks(work_of(matrices_, problem_.key_blocks() + slots, launch.key_tiles));
    launch.slots = static_cast<int>(slots);
    launch.owners_offset = workspace_.reserve({matrices_, slots, sizeof(int32_t)});
    launch.pieces_offset =
        workspace_.reserve({matrices_, slots, problem_.lists.block_keys,
                            dense_.key_features + dense_.value_features, sizeof(float)});
    lay_out_stages(launch.block, SparseKernel::key_gradients, blocks);
    return launch;
  }

  const SparseAttentionProblem& problem_;
  const AttentionProblem& dense_;
  const GpuInfo& gpu_;
  SparseCommonPlan& common_;
  WorkspaceLayout& workspace_;
  int64_t lists_;
  int64_t matrices_;  // of one launch: its items times its groups of heads
};

std::string describe(const char* name, const GatherBlock& block, const char* kept) {
  return concatenate(name, ": ", block.kept_rows(), " ", kept, ", warps ", block.warps(),
                     ", stages ", block.stages);
}

}  // namespace

PortableSparsePlan plan_portable_sparse(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                        SparseCommonPlan& common, WorkspaceLayout& workspace) {
  const AttentionLayouts& layouts = problem.dense.layouts;
  Planner planner(problem, gpu, common, workspace);
  PortableSparsePlan plan;
  if (problem.dense.pass == Pass::forward) {
    plan.forward = planner.list_launch(SparseKernel::forward);
    return plan;
  }
  // In float32 that kernel also refines each row's delta, which dK needs.
  if (layouts.grad_q.present() || layouts.grad_k.type == ElementType::float32)
    plan.query_gradient = planner.list_launch(SparseKernel::query_gradient);
  if (layouts.grad_k.present() || layouts.grad_v.present())
    plan.key_gradients = planner.key_launch();
  plan.sums_keys = common.sums_keys;
  return plan;
}

std::string describe(const PortableSparsePlan& plan) {
  std::string text = "kernel: cuda sm80 (portable)\n";
  if (const auto& launch = plan.forward) {
    text += describe("forward", launch->block, "rows");
    text += launch->tiling.splits > 1
                ? concatenate(", each list in ", launch->tiling.splits, " parts\n")
                : "\n";
  }
  if (plan.query_gradient) text += describe("dQ", plan.query_gradient->block, "rows") + "\n";
  if (const auto& launch = plan.key_gradients) {
    text += describe("dK and dV", launch->block, plan.sums_keys ? "keys of a list" : "keys");
    if (launch->terms) {
      text += concatenate(", added in waves of ", launch->terms->wave_lists, " lists");
    } else if (plan.sums_keys) {
      text += ", added atomically";
    } else if (launch->slots > 0) {
      text += concatenate(", in pieces of ", launch->piece_entries, " lists");
    }
    text += "\n";
  }
  return text;
}

}  // namespace attentile
