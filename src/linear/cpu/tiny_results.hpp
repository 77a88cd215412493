// Finds results so small that flushing denormals to zero may have spoilt them.
#pragma once

#include <cstdint>

#include "base/cpu/simd/run.hpp"
#include "linear/cpu/kernels.hpp"

namespace attentile::cpu::ATTENTILE_ISA::linear_kernels {

// Whether a head of the result holds nothing but tiny numbers. It stops at the first that is not.
template <typename Real>
bool has_tiny_head(const Layout& layout, void* data, const BatchShape& batch, int64_t heads,
                   int64_t rows, int64_t columns) {
  if (!layout.present() || layout.type == ElementType::float16 || rows * columns == 0) return false;
  constexpr auto kTiny = static_cast<Real>(sizeof(Real) == 4 ? 0x1p-80 : 0x1p-900);
  const Run elements{static_cast<std::byte*>(data), layout.type, 1};
  for (int64_t matrix = 0; matrix < batch.count() * heads; ++matrix) {
    const int64_t first = layout.batch_offset(batch, matrix / heads) + matrix % heads * layout.head;
    bool tiny = true;
    for (int64_t index = 0; tiny && index < rows * columns; ++index) {
      const int64_t offset = index / columns * layout.row + index % columns * layout.column;
      const auto value = read_first<Real>(elements.from(first + offset));
      tiny = -kTiny < value && value < kTiny;
    }
    if (tiny) return true;
  }
  return false;
}

template <typename Real>
bool has_tiny_results(const LinearProblem& problem, const LinearData& data) {
  const auto& layouts = problem.layouts;
  const auto of_queries = [&](const Layout& layout, void* first, int64_t columns) {
    return has_tiny_head<Real>(layout, first, problem.batch, problem.query_heads, problem.queries,
                               columns);
  };
  const auto of_keys = [&](const Layout& layout, void* first, int64_t rows, int64_t columns) {
    return has_tiny_head<Real>(layout, first, problem.batch, problem.key_heads, rows, columns);
  };
  const int64_t features = problem.key_features;
  const int64_t values = problem.value_features;
  if (!problem.backward) {
    return of_queries(layouts.out, data.out, values) ||
           of_keys(layouts.final_kv, data.final_kv, features, values);
  }
  return of_queries(layouts.grad_q, data.grad_q, features) ||
         of_keys(layouts.grad_k, data.grad_k, problem.keys, features) ||
         of_keys(layouts.grad_v, data.grad_v, problem.keys, values) ||
         of_keys(layouts.grad_log_decay, data.grad_log_decay, problem.keys, 1) ||
         of_keys(layouts.grad_initial_kv, data.grad_initial_kv, features, values);
}

}  // namespace attentile::cpu::ATTENTILE_ISA::linear_kernels
