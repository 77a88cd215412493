#include <algorithm>

#include "attention/capabilities.hpp"
#include "attention/tangent/plan.hpp"

namespace attentile {

CpuTangentPlan plan_for(const TangentProblem& problem, const CpuInfo& cpu) {
  require_cpu_takes(problem.primal);
  CpuTangentPlan plan;
  plan.of_scores = problem.of_scores();
  CpuAttentionPlan& blocks = plan.primal = plan_cpu_attention(problem.primal, cpu);
  if (blocks.blocks == 0) return plan;
  blocks.threads = std::min(blocks.threads, blocks.blocks);

  const int64_t element = size_of(wide_type(problem.primal.type()));
  const int64_t rows = round_up(blocks.block_queries * blocks.folded_heads, kCpuRowGranule);
  WorkspaceLayout buffers;
  buffers.reserve({blocks.scratch.bytes});
  const int64_t tangents = buffers.reserve({blocks.scratch.bytes});
  plan.panels = buffers.reserve(
      {static_cast<int64_t>(TangentPanel::count), kCpuTileKeys, kCpuRowGranule, element});
  plan.sums = buffers.reserve({rows, blocks.value_pitch, element});
  plan.totals = buffers.reserve({rows + 1, blocks.value_pitch, element});
  blocks.scratch.bytes = buffers.bytes();

  CpuScratchLayout& moved = (plan.tangent = blocks).scratch;
  for (int64_t* offset : {&moved.queries, &moved.keys, &moved.values, &moved.paired_keys})
    *offset += tangents;
  WorkspaceLayout workspace;
  workspace.reserve({blocks.threads, blocks.scratch.bytes});
  plan.workspace_bytes = workspace.bytes();
  return plan;
}

std::string describe(const CpuTangentPlan& plan) {
  const CpuAttentionPlan& blocks = plan.primal;
  return concatenate("kernel: cpu ", name_of(blocks.instruction_set),
                     plan.of_scores ? " score tangents" : " tangent",
                     "\ntiles: ", blocks.block_queries, " queries x ", blocks.folded_heads,
                     " heads x ", kCpuTileKeys, " keys\nthreads: ", blocks.threads, '\n',
                     blocks.pairs == PairProduct::none ? "" : "products: pairs of bfloat16\n");
}

}  // namespace attentile
