#include <algorithm>
#include <bit>

#include "select/plan.hpp"

namespace attentile::selection {
namespace {

constexpr double kWorkOfOneThread = 4e5;          // in multiply-adds
constexpr int64_t kBlockBytes = 256 << 10;        // of a block's heads, which stay in the L2 cache
constexpr int64_t kMostListBytes = 96 << 20;      // of all workers
constexpr int64_t kMostScratchBytes = 128 << 20;  // likewise
constexpr int64_t kTasksOfWorker = 4;             // so that all finish at about the same time
constexpr int64_t kLeastPartKeys = 512;
constexpr int64_t kAmxSide = 16;

void lay_out_scratch(const Problem& problem, CpuPlan& plan) {
  const int64_t bytes = size_of(wide_type(problem.type()));
  WorkspaceLayout scratch;
  // AMX reads whole squares, and so past the last row.
  scratch.reserve({plan.block_queries * problem.heads + kAmxSide, plan.pitch, bytes});
  plan.weights_offset = scratch.reserve({plan.block_queries, problem.heads, bytes});
  plan.shifts_offset = scratch.reserve({problem.heads, sizeof(int)});
  plan.line_offset = scratch.reserve({2, plan.pitch, bytes});
  plan.keys_offset = scratch.reserve({plan.depth, kCpuTileBytes});
  plan.scratch_bytes = scratch.bytes();
}

}  // namespace

CpuPlan plan_for(const Problem& problem, const CpuInfo& cpu) {
  CpuPlan plan;
  plan.instruction_set = cpu.instruction_set;
  if (problem.empty()) return plan;
  const int64_t rows = problem.batch.count() * problem.queries;
  const int64_t keys = problem.most_visible(problem.queries - 1);
  if (!problem.needs_scores(keys)) {
    plan.block_queries = kCpuMostQueries;
    plan.workers = workers_for(work_of(rows, problem.top_k, 8), kWorkOfOneThread, cpu.threads);
    return plan;
  }

  const bool amx = cpu.instruction_set == InstructionSet::amx;
  const int64_t bytes = size_of(wide_type(problem.type()));
  plan.pairs = problem.type() == ElementType::bfloat16 &&
               (amx || cpu.instruction_set == InstructionSet::avx512_bf16);
  plan.depth = plan.pairs ? round_up(ceil_div<int64_t>(problem.features, 2), amx ? kAmxSide : 1)
                          : problem.features;
  plan.pitch = round_up(plan.depth, 64 / bytes);
  plan.log2_heads = std::bit_width(static_cast<uint64_t>(problem.heads - 1));
  plan.list_capacity = round_up<int64_t>(2 * problem.top_k + 128, 16);
  plan.list_bytes = kCpuListHeaderBytes + plan.list_capacity * (bytes + 4);

  const int64_t most_lists = kMostListBytes / plan.list_bytes;
  plan.workers = workers_for(work_of(rows, keys, problem.heads, problem.features + 8),
                             kWorkOfOneThread, std::min(cpu.threads, most_lists));
  const int64_t most_queries =
      std::clamp(kBlockBytes / bytes / plan.pitch / problem.heads, int64_t{1},
                 std::min(kCpuMostQueries, most_lists / plan.workers));
  const int64_t blocks = ceil_div(problem.queries, most_queries);
  plan.block_queries = ceil_div(problem.queries, blocks);
  const int64_t all_blocks = problem.batch.count() * ceil_div(problem.queries, plan.block_queries);
  if (plan.workers > 1) {
    // Each part keeps top_k keys, which is wasted on one that is not much longer than that.
    const int64_t most_parts = std::min(keys / std::max(kLeastPartKeys, problem.top_k),
                                        most_lists / plan.block_queries / all_blocks);
    plan.parts = std::max<int64_t>(
        std::min(ceil_div(kTasksOfWorker * plan.workers, all_blocks), most_parts), 1);
  }

  lay_out_scratch(problem, plan);
  plan.workers = std::clamp<int64_t>(kMostScratchBytes / plan.scratch_bytes, 1,
                                     std::min(plan.workers, all_blocks * plan.parts));
  WorkspaceLayout workspace;
  workspace.reserve({plan.workers, plan.scratch_bytes});
  plan.lists_offset = workspace.reserve({plan.parts > 1 ? all_blocks * plan.parts : plan.workers,
                                         plan.block_queries, plan.list_bytes});
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

}  // namespace attentile::selection
