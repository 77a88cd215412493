#include "attention/cached/prologue.hpp"

#include "base/staging.hpp"
#include "base/workspace.hpp"

namespace attentile {
namespace {

Layout integers(int64_t item_stride, int64_t stride) {
  return {.type = ElementType::int32,
          .alignment = kVectorBytes,
          .batch = {item_stride},
          .head = stride};
}

}  // namespace

CachePrologue plan_cache_prologue(const AttentionProblem& problem) {
  CachePrologue plan;
  if (!problem.has_cache()) return plan;
  const AttentionLayouts& layouts = problem.layouts;
  const int64_t sequences = problem.batch.count();
  WorkspaceLayout workspace;
  if (problem.query_layout == QueryLayout::packed)
    plan.cu_seqlens = workspace.reserve({sequences + 1, sizeof(int32_t)});
  if (layouts.cache_lengths.type == ElementType::int64)
    plan.lengths = workspace.reserve({sequences, sizeof(int32_t)});
  if (layouts.page_table.type == ElementType::int64)
    plan.page_table = workspace.reserve({sequences, table_width(problem), sizeof(int32_t)});
  plan.bytes = workspace.bytes();
  return plan;
}

AttentionProblem CachePrologue::narrowed(AttentionProblem problem) const {
  AttentionLayouts& layouts = problem.layouts;
  if (cu_seqlens) layouts.cu_seqlens_q = integers(0, 1);
  if (lengths) layouts.cache_lengths = integers(1, 0);
  if (page_table) layouts.page_table = integers(table_width(problem), 1);
  return problem;
}

AttentionData CachePrologue::narrowed(AttentionData data, std::byte* workspace) const {
  if (cu_seqlens) data.cu_seqlens_q = workspace + *cu_seqlens;
  if (lengths) data.cache_lengths = workspace + *lengths;
  if (page_table) data.page_table = workspace + *page_table;
  return data;
}

}  // namespace attentile
