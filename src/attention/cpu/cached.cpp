#include <cstring>

#include "attention/cached/cache_index.hpp"
#include "attention/cpu/passes.hpp"
#include "attention/operands.hpp"

namespace attentile::cpu {
namespace {

// On one thread: attending to a token takes far longer than copying it.
void append(const Operand& tokens, const Operand& cache, const AttentionProblem& problem,
            const AttentionData& data) {
  const CacheIndex index = cache_index(problem, data);
  if (!index.present()) return;  // there is no sequence
  const MatrixShape shape = shape_of(tokens, problem);
  const Layout& from = problem.layouts.*tokens.layout;
  const Layout& to = problem.layouts.*cache.layout;
  const auto* const source = static_cast<const std::byte*>(data.*tokens.data);
  auto* const target = static_cast<std::byte*>(data.*cache.data);
  const int64_t bytes = size_of(from.type);
  const int64_t run = from.column == 1 && to.column == 1 ? shape.columns : 1;
  for (int64_t item = 0; item < shape.batch.count(); ++item) {
    for (int64_t token = 0; token < shape.rows; ++token) {
      const CacheIndex::Slot slot = index.slot(item, index.length(item) + token);
      for (int64_t head = 0; head < shape.heads; ++head) {
        const int64_t read = item * from.batch[0] + head * from.head + token * from.row;
        const int64_t written = slot.outer * to.batch[0] + head * to.head + slot.row * to.row;
        for (int64_t feature = 0; feature < shape.columns; feature += run) {
          std::memcpy(target + (written + feature * to.column) * bytes,
                      source + (read + feature * from.column) * bytes,
                      static_cast<size_t>(run * bytes));
        }
      }
    }
  }
}

}  // namespace

void append_to_cache(const AttentionProblem& problem, const AttentionData& data) {
  append(operand::kNewK, operand::kK, problem, data);
  append(operand::kNewV, operand::kV, problem, data);
}

}  // namespace attentile::cpu
