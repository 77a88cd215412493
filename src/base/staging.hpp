// Decides which tensors a GPU kernel cannot use where they lie, and finds them room.
#pragma once

#include <cstdint>

#include "base/layout.hpp"
#include "base/strided_copy.hpp"
#include "base/workspace.hpp"

namespace attentile {

struct Staging {
  enum class Direction { in, out };

  const char* reason = nullptr;  // null if the kernel uses the caller's memory
  Direction direction = Direction::in;
  int64_t offset = 0;  // in the workspace
  StridedCopy copy;

  bool needed() const { return reason != nullptr; }
};

struct MatrixShape {
  BatchShape batch;
  int64_t heads = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  // A kernel may write this many partial results for each head, which are then summed.
  int64_t parts_per_head = 1;
  // False if the kernel does not mind a row that ends inside a vector.
  bool whole_vectors = true;
};

// The row length that kernels see: whole vectors, and at least one.
int64_t padded_columns(int64_t columns, ElementType type);

// Kernels want rows of whole, aligned vectors. If `layout` does not have them, or is a result that
// must be summed, it is replaced by the layout of a stand-in.
Staging stage_if_needed(Layout& layout, const MatrixShape& shape, Staging::Direction direction,
                        WorkspaceLayout& workspace);

// A copy out that sums no parts, and so fills a gradient with zeros.
Staging stage_zeros(const Layout& layout, const MatrixShape& shape);

}  // namespace attentile
