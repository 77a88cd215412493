#include "attention/cpu/dense.hpp"

#include <cstring>

#include "attention/cpu/kernels.hpp"

namespace attentile::cpu {
namespace {

// A gradient that broadcasts has elements even on an axis where the call has none.
void write_zeros(const Layout& layout, void* data, BatchShape batch, int64_t heads, int64_t rows,
                 int64_t columns) {
  if (!layout.present()) return;
  const auto extent = [](int64_t size, int64_t stride) { return stride == 0 ? 1 : size; };
  for (int axis = 0; axis < batch.axes; ++axis) {
    batch.sizes[axis] = extent(batch.sizes[axis], layout.batch[axis]);
  }
  heads = extent(heads, layout.head);
  const int64_t bytes = size_of(layout.type);
  for (int64_t matrix = 0; matrix < batch.count() * heads; ++matrix) {
    const int64_t first = layout.batch_offset(batch, matrix / heads) + matrix % heads * layout.head;
    for (int64_t row = 0; row < extent(rows, layout.row); ++row) {
      for (int64_t column = 0; column < extent(columns, layout.column); ++column) {
        const int64_t offset = first + row * layout.row + column * layout.column;
        std::memset(static_cast<std::byte*>(data) + offset * bytes, 0, static_cast<size_t>(bytes));
      }
    }
  }
}

void write_zero_gradients(const AttentionProblem& problem, const AttentionData& data) {
  const auto& layouts = problem.layouts;
  const BatchShape& batch = problem.batch;
  const int64_t heads = problem.query_heads;
  write_zeros(layouts.grad_q, data.grad_q, batch, heads, problem.queries, problem.key_features);
  write_zeros(layouts.grad_k, data.grad_k, batch, problem.key_heads, problem.keys,
              problem.key_features);
  write_zeros(layouts.grad_v, data.grad_v, batch, problem.value_heads, problem.keys,
              problem.value_features);
  write_zeros(layouts.grad_bias, data.grad_bias, batch, heads, problem.queries, problem.keys);
  write_zeros(layouts.grad_sinks, data.grad_sinks, batch, heads, 1, 1);
  write_zeros(layouts.grad_alibi_slopes, data.grad_alibi_slopes, batch, heads, problem.queries, 1);
}

// A tensor with no elements may have null data, which nothing may be added to.
AttentionProblem without_strides_from_null(AttentionProblem problem, const AttentionData& data) {
  for_each_operand(
      [](const char* /*name*/, Layout& layout, const void* first) {
        if (first == nullptr) layout = {.type = layout.type};
      },
      problem.layouts, data);
  return problem;
}

using Kernel = void (*)(const AttentionCall&);

Kernel kernel_for(const CpuAttentionPlan& plan) {
  if (plan.pass == Pass::forward)
    return ATTENTILE_BUILD_FOR(plan.instruction_set, attention_forward);
  return ATTENTILE_BUILD_FOR(plan.instruction_set, attention_backward);
}

}  // namespace

void run_attention(const AttentionProblem& problem, const CpuAttentionPlan& plan,
                   const AttentionData& data, std::byte* workspace, const Threads& threads,
                   const CacheIndex& cache) {
  write_zeros(problem.layouts.zero_grad_bias, data.zero_grad_bias, problem.batch,
              problem.query_heads, problem.queries, 1);
  if (plan.blocks > 0) {
    kernel_for(plan)(
        {without_strides_from_null(problem, data), plan, data, workspace, threads, cache});
  } else if (problem.pass == Pass::backward) {
    write_zero_gradients(problem, data);
  }
}

}  // namespace attentile::cpu
