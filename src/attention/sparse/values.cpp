#include "attention/sparse/values.hpp"

#include <algorithm>

#include "base/failure.hpp"

namespace attentile {
namespace {

template <typename Index>
Index largest_of(const Index* list, int64_t entries, int64_t stride) {
  Index largest = -1;
  if (stride == 1) {  // this loop is vectorised
    for (int64_t entry = 0; entry < entries; ++entry) largest = std::max(largest, list[entry]);
  } else {
    for (int64_t entry = 0; entry < entries; ++entry)
      largest = std::max(largest, list[entry * stride]);
  }
  return largest;
}

template <typename Index>
void check_lists(const SparseAttentionProblem& problem, const Index* indices) {
  const auto& [dense, lists] = problem;
  const Layout& layout = lists.indices;
  // Lists that broadcast are read once.
  const auto distinct = [](int64_t count, int64_t stride) { return stride == 0 ? 1 : count; };
  BatchShape batch = dense.batch;
  for (int axis = 0; axis < batch.axes; ++axis)
    batch.sizes[axis] = distinct(batch.sizes[axis], layout.batch[axis]);
  const int64_t entries = distinct(lists.entries, layout.column);
  const int64_t key_blocks = problem.key_blocks();
  const int64_t query_blocks = distinct(problem.query_blocks(), layout.row);

  for (int64_t item = 0; item < batch.count(); ++item) {
    for (int64_t head = 0; head < distinct(lists.heads, layout.head); ++head) {
      const Index* const first = indices + layout.batch_offset(batch, item) + head * layout.head;
      for (int64_t block = 0; block < query_blocks; ++block) {
        const int64_t largest = largest_of(first + block * layout.row, entries, layout.column);
        if (largest < key_blocks) continue;
        fail(Fault::invalid_argument, "indices holds ", largest, " in row ", block, " of head ",
             head, " of batch item ", item, "; expected less than ", key_blocks, ", the number of ",
             lists.block_keys == 1 ? "keys" : "blocks of keys");
      }
    }
  }
}

}  // namespace

void check_indices(const SparseAttentionProblem& problem, const void* indices) {
  if (!problem.dense.has_rows() || problem.lists.entries == 0) return;
  if (problem.lists.indices.type == ElementType::int32) {
    check_lists(problem, static_cast<const int32_t*>(indices));
  } else {
    check_lists(problem, static_cast<const int64_t*>(indices));
  }
}

}  // namespace attentile
