// A valid call that merges partial attention, as every back end sees it.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "base/layout.hpp"

namespace attentile {

inline constexpr int kMaxMergedParts = 8;

// One T for an output, [head, query, feature], and one for its LSE, [head, query].
template <typename T>
struct OutAndLse {
  T out{};
  T lse{};
};

template <typename T>
struct MergeOperands {
  OutAndLse<T> whole;  // the results; in the backward pass, their gradients
  OutAndLse<T> parts[kMaxMergedParts];
  OutAndLse<T> gradients[kMaxMergedParts];
};

using MergeData = MergeOperands<void*>;

struct MergeRow {
  int64_t item;
  int64_t head;
  int64_t query;
};

struct MergeProblem {
  Pass pass = Pass::forward;
  int parts = 0;
  BatchShape batch;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t features = 0;
  MergeOperands<Layout> layouts;

  ATTENTILE_HOST_DEVICE int64_t rows() const { return batch.count() * heads * queries; }

  // Rows are numbered in the memory order of the result, or of its gradient.
  ATTENTILE_HOST_DEVICE MergeRow row(int64_t index) const {
    const bool heads_inside = layouts.whole.out.head < layouts.whole.out.row;
    const int64_t item = index / (heads * queries);
    const int64_t within = index - item * heads * queries;
    const int64_t inner_size = heads_inside ? heads : queries;
    const int64_t outer = within / inner_size;
    const int64_t inner = within - outer * inner_size;
    return heads_inside ? MergeRow{item, inner, outer} : MergeRow{item, outer, inner};
  }

  ATTENTILE_HOST_DEVICE int64_t offset(const Layout& layout, const MergeRow& at) const {
    return layout.batch_offset(batch, at.item) + at.head * layout.head + at.query * layout.row;
  }
};

}  // namespace attentile
