// Appends to a cache.
#include <cstring>

#include "attention/cached/cache_index.hpp"
#include "attention/cached/cache_scales.hpp"
#include "attention/cpu/passes.hpp"
#include "attention/operands.hpp"
#include "base/cpu/simd/run.hpp"
#include "base/float8.hpp"

namespace attentile::cpu {
namespace {

using baseline::Run;

void copy_row(Run from, Run to, int64_t features) {
  const int64_t run = from.stride == 1 && to.stride == 1 ? features : 1;
  for (int64_t feature = 0; feature < features; feature += run) {
    std::memcpy(to.from(feature).data, from.from(feature).data,
                static_cast<size_t>(run * size_of(from.type)));
  }
}

void quantize_row(Run from, Run to, int64_t features, float scale) {
  baseline::with_wide_type(from.type, [&]<typename Real>() {
    constexpr int64_t kPart = 64;
    Real numbers[kPart];
    for (int64_t first = 0; first < features; first += kPart) {
      const int64_t count = smaller(kPart, features - first);
      baseline::read_run(from.from(first), count, numbers);
      for (int64_t at = 0; at < count; ++at)
        to.as<Float8>()[(first + at) * to.stride] =
            to_float8(static_cast<float>(numbers[at] / scale));
    }
  });
}

// On one thread: attending to a token takes far longer than copying it.
void append(const Operand& tokens, const Operand& cache, const CacheScale& scale,
            const AttentionProblem& problem, const AttentionData& data) {
  const auto index = cache_index<GivenCacheIndex>(problem, data);
  if (data.*tokens.data == nullptr) return;
  const MatrixShape shape = shape_of(tokens, problem);
  const Layout& from = problem.layouts.*tokens.layout;
  const Layout& to = problem.layouts.*cache.layout;
  const auto row_at = [](void* elements, const Layout& layout, int64_t outer, int64_t head,
                         int64_t row) {
    const int64_t offset = outer * layout.batch[0] + head * layout.head + row * layout.row;
    return Run{static_cast<std::byte*>(elements) + offset * size_of(layout.type), layout.type,
               layout.column};
  };
  for (int64_t item = 0; item < shape.batch.count() && shape.columns > 0; ++item) {
    const Range<int64_t> own = index.new_tokens(item);
    for (int64_t token = own.begin; token < own.end; ++token) {
      const CacheSlot slot = index.slot(item, index.length(item) + token - own.begin);
      for (int64_t head = 0; head < shape.heads; ++head) {
        const Run source = row_at(data.*tokens.data, from, item, head, token);
        const Run target = row_at(data.*cache.data, to, slot.outer, head, slot.row);
        to.type == ElementType::float8 ? quantize_row(source, target, shape.columns, scale.at(head))
                                       : copy_row(source, target, shape.columns);
      }
    }
  }
}

}  // namespace

void append_to_cache(const AttentionProblem& problem, const AttentionData& data) {
  const CacheScales scales = cache_scales(problem, data);
  append(operand::kNewK, operand::kK, scales.k, problem, data);
  append(operand::kNewV, operand::kV, scales.v, problem, data);
}

}  // namespace attentile::cpu
