// Runs a planned call for attention's tangents on the CPU.
#include "attention/tangent/cpu/kernels.hpp"
#include "attention/tangent/plan.hpp"
#include "attention/tangent/validate.hpp"

namespace attentile {
namespace {

// A tensor with no elements may have null data, which nothing may be added to.
AttentionProblem without_idle_strides(AttentionProblem problem, const AttentionData& data) {
  for (const Operand* each : operand::kOfKernels) {
    Layout& layout = problem.layouts.*each->layout;
    if (data.*each->data == nullptr) layout = {.type = layout.type};
  }
  return problem;
}

}  // namespace

void run(const ValidatedTangent& call, const CpuTangentPlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  if (plan.primal.blocks == 0) return;
  const TangentProblem& problem = call.problem();
  const TangentData& data = call.data();
  const AttentionProblem primal = without_idle_strides(problem.primal, data.primal);
  const AttentionProblem tangent = without_idle_strides(problem.tangent, data.tangent);
  const GivenCacheIndex cache{};
  const varlen::Sequences sequences{};
  const CacheScales scales = cache_scales(primal, data.primal);
  ATTENTILE_BUILD_FOR(plan.primal.instruction_set, attention_tangent)
  ({{primal, plan.primal, data.primal, workspace, threads, cache, sequences, scales, nullptr},
    {tangent, plan.tangent, data.tangent, workspace, threads, cache, sequences, scales, nullptr},
    plan,
    problem.scores,
    data.scores,
    problem.first_query});
}

}  // namespace attentile
