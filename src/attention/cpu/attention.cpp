// Runs a planned attention call on the CPU.
#include <cstring>
#include <optional>

#include "attention/cpu/kernels.hpp"
#include "attention/cpu/passes.hpp"
#include "attention/packed/bind.hpp"
#include "attention/plan.hpp"
#include "attention/validate.hpp"
#include "attention/values.hpp"
#include "base/cpu/simd/tensor_rows.hpp"

namespace attentile {
namespace {

using namespace cpu;
using namespace operand;

// A gradient that broadcasts has elements even on an axis where the call has none.
void write_zeros(const Operand& gradient, const AttentionProblem& problem,
                 const AttentionData& data) {
  const Layout& layout = problem.layouts.*gradient.layout;
  const auto elements = data.*gradient.data;
  if (!layout.present() || elements == nullptr) return;
  const MatrixShape shape = shape_of(gradient, problem);
  BatchShape batch = shape.batch;
  const auto extent = [](int64_t size, int64_t stride) { return stride == 0 ? 1 : size; };
  for (int axis = 0; axis < batch.axes; ++axis) {
    batch.sizes[axis] = extent(batch.sizes[axis], layout.batch[axis]);
  }
  const int64_t heads = extent(shape.heads, layout.head);
  for (int64_t matrix = 0; matrix < batch.count() * heads; ++matrix) {
    const baseline::TensorRows rows(layout, elements, batch, matrix / heads);
    for (int64_t row = 0; row < extent(shape.rows, layout.row); ++row) {
      for (int64_t column = 0; column < extent(shape.columns, layout.column); ++column) {
        std::memset(rows.row(matrix % heads, row, column).data, 0, size_of(layout.type));
      }
    }
  }
}

}  // namespace

void cpu::run_kernels(const AttentionProblem& problem, const CpuAttentionPlan& plan,
                      const AttentionData& data, std::byte* workspace, const Threads& threads,
                      const varlen::Sequences& sequences, const GivenLists* lists) {
  write_zeros(kZeroGradBias, problem, data);
  if (plan.blocks == 0) {
    for (const Operand* gradient :
         {&kGradQ, &kGradK, &kGradV, &kGradBias, &kGradSinks, &kGradSlopes}) {
      write_zeros(*gradient, problem, data);
    }
    return;
  }
  // A tensor with no elements may have null data, which nothing may be added to.
  std::optional<AttentionProblem> without_strides;
  for (const Operand* each : kOfKernels) {
    const ElementType type = (problem.layouts.*each->layout).type;
    if (type == ElementType::absent || data.*each->data != nullptr) continue;
    if (!without_strides) without_strides = problem;
    without_strides->layouts.*each->layout = {.type = type};
  }
  const auto cache = cache_index<GivenCacheIndex>(problem, data);
  const CacheScales scales = cache_scales(problem, data);
  const AttentionCall call{without_strides ? *without_strides : problem,
                           plan,
                           data,
                           workspace,
                           threads,
                           cache,
                           sequences,
                           scales,
                           lists};
  if (problem.pass == Pass::backward)
    return ATTENTILE_BUILD_FOR(plan.instruction_set, attention_backward)(call);
  const std::span plans = plan.sequence_plans
                              ? plan_sequences(problem, plan, data, sequences, workspace)
                              : std::span(&plan, 1);
  if (plans.empty()) return;
  ATTENTILE_BUILD_FOR(plan.instruction_set, attention_forward)
  (call, plans.data(), std::ssize(plans));
}

void run(const ValidatedAttention& call, const CpuCallPlan& plan, std::byte* workspace,
         const Threads& threads) {
  const AttentionProblem& problem = call.problem();
  const AttentionData& data = call.data();
  const CpuAttentionPlan& kernels = plan.kernels;
  check_values(problem, data);
  if (const auto& packed = plan.packed) {
    run_kernels(packed->dense, kernels, describe_packed_rows(problem, data, *packed, workspace),
                workspace + plan.kernels_offset, threads, sequences_of(problem, data));
    finish_packed_results(problem, data, *packed, workspace);
  } else if (problem.has_cache()) {
    append_to_cache(problem, data);
    run_kernels(problem, kernels, data, workspace, threads);
    if (problem.query_layout == QueryLayout::dense) return;
    const varlen::SpareRows spare = spare_rows_of(problem, data);
    spare.fill(spare.sequences.count, {});
  } else {
    run_kernels(problem, kernels, data, workspace, threads);
  }
}

}  // namespace attentile
