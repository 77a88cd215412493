#include "attention/packed/bind.hpp"

namespace attentile {
namespace {

using namespace operand;

varlen::TokenRows token_rows(const Operand& tensor, const AttentionProblem& problem,
                             const AttentionData& data) {
  const Layout& layout = problem.layouts.*tensor.layout;
  const MatrixShape shape = shape_of(tensor, problem);
  const int logarithm = &tensor == &kLse ? 0 : &tensor == &kRowStats ? 1 : -1;
  const int64_t element = size_of(layout.type);
  const bool in_vectors = logarithm < 0 && layout.column == 1 && layout.alignment == kVectorBytes &&
                          (shape.columns | layout.row | layout.head) * element % kVectorBytes == 0;
  const int64_t unit = in_vectors ? kVectorBytes : element;
  return {.data = static_cast<std::byte*>(data.*tensor.data),
          .token_bytes = layout.row * element,
          .head_bytes = layout.head * element,
          .unit_stride_bytes = layout.column * unit,
          .unit_bytes = static_cast<int>(unit),
          .units =
              static_cast<int>(in_vectors ? shape.columns * element / kVectorBytes : shape.columns),
          .heads = static_cast<int>(shape.heads),
          .logarithm = logarithm,
          .of_keys = tensor.axes[1] == keys};
}

}  // namespace

varlen::Sequences sequences_of(const AttentionProblem& problem, const AttentionData& data) {
  if (problem.query_layout != QueryLayout::packed) return {};
  const varlen::Side queries{offsets_in(kCuSeqlensQ, problem, data),
                             static_cast<int>(problem.queries),
                             static_cast<int>(problem.longest_queries)};
  varlen::Sequences over_cache;
  over_cache.count = static_cast<int>(problem.batch.count());
  over_cache.queries = over_cache.keys = queries;
  if (problem.has_cache()) return over_cache;
  return {.count = static_cast<int>(problem.packed_sequences),
          .queries = queries,
          .keys = {offsets_in(offsets_of_keys(problem), problem, data),
                   static_cast<int>(problem.keys), static_cast<int>(problem.longest_keys)},
          .aligns_ends = problem.aligns_ends,
          .position = problem.query_offset,
          .positions = {static_cast<const int32_t*>(data.query_offsets),
                        {problem.layouts.query_offsets.batch[0], 0, 0}}};
}

varlen::SpareRows spare_rows_of(const AttentionProblem& problem, const AttentionData& data) {
  constexpr std::array kForward = {&kOut, &kLse, &kRowStats};
  constexpr std::array kBackward = {&kGradQ, &kGradK, &kGradV};
  varlen::SpareRows spare;
  spare.sequences = sequences_of(problem, data);
  for (const Operand* tensor : problem.pass == Pass::forward ? kForward : kBackward) {
    if ((problem.layouts.*tensor->layout).present())
      spare.results[spare.count++] = token_rows(*tensor, problem, data);
  }
  return spare;
}

}  // namespace attentile
