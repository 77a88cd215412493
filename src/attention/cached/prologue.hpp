// The first kernel of a call over a cache on a GPU. It appends k and v, and gives the attention
// kernels int32 lengths and pages, and offsets that are safe to follow. Of packed queries, the
// sequence with the first bad offset and all later ones get no tokens, and the prologue fills the
// rows that are left without a sequence.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "attention/problem.hpp"

namespace attentile {

// Where the int32 copies lie, at the start of the workspace.
struct CachePrologue {
  std::optional<int64_t> cu_seqlens;
  std::optional<int64_t> lengths;
  std::optional<int64_t> page_table;
  int64_t bytes = 0;

  bool copies_any() const { return cu_seqlens || lengths || page_table; }

  // The call with the copies in place of the caller's tensors.
  AttentionProblem narrowed(AttentionProblem problem) const;
  AttentionData narrowed(AttentionData data, std::byte* workspace) const;
};

// It is empty for a call without a cache.
CachePrologue plan_cache_prologue(const AttentionProblem& problem);

// The entries of each sequence in the page table.
inline int64_t table_width(const AttentionProblem& problem) {
  return problem.page_size == 0 ? 0 : problem.keys / problem.page_size;
}

}  // namespace attentile
