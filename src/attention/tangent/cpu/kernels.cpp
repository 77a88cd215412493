// Attention's tangents on the CPU. A worker takes a block of rows, and owns its results.
#include "attention/tangent/cpu/kernels.hpp"

#include "attention/tangent/cpu/score_block.hpp"
#include "attention/tangent/cpu/tangent_block.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

void attention_tangent(const TangentCall& call) {
  using namespace tangent_kernels;
  const CpuAttentionPlan& plan = call.plan.primal;
  with_wide_type(call.primal.problem.layouts.q.type, [&]<typename Real>() {
    for_each_item(call.primal.threads, plan.threads, plan.blocks, [&](int64_t worker, int64_t at) {
      const AmxScope amx(call.primal);
      const BlockPair blocks{call, worker, Block::numbered(call.primal, at)};
      if (call.plan.of_scores) return ScoreBlock<Real>(blocks).run();
      for (Attempt attempt = Attempt::first;; attempt = Attempt::repair) {
        if (TangentBlock<Real>(blocks, attempt).run() || attempt == Attempt::repair) break;
      }
    });
  });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
