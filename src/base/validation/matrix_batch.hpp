// Stand-ins in the workspace for batches of matrices, which broadcast as their originals do.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "base/matrix_batch.hpp"
#include "base/strided_copy.hpp"

namespace attentile {

// The items in which one of the layouts differs. They are numbered anew, but keep their offsets.
inline MatrixItems distinct_items(const MatrixItems& items, std::initializer_list<Layout> layouts) {
  MatrixItems distinct = items;
  const auto shrink = [&](int64_t& size, const auto& steps) {
    if (std::ranges::none_of(layouts, steps)) size = std::min<int64_t>(size, 1);
  };
  shrink(distinct.heads, [](const Layout& layout) { return layout.head != 0; });
  for (int axis = 0; axis < items.batch.axes; ++axis) {
    shrink(distinct.batch.sizes[axis], [&](const Layout& each) { return each.batch[axis] != 0; });
  }
  return distinct;
}

// Row-major, and broadcasting along the axes on which `items` has size 1.
inline Layout packed_layout(const MatrixItems& items, int64_t rows, int64_t pitch,
                            ElementType type) {
  Layout layout = {.type = type, .alignment = kVectorBytes, .row = pitch, .column = 1};
  int64_t stride = rows * pitch;
  const auto next = [&](int64_t size) {
    return size == 1 ? 0 : std::exchange(stride, stride * size);
  };
  layout.head = next(items.heads);
  for (int axis = items.batch.axes - 1; axis >= 0; --axis) {
    layout.batch[axis] = next(items.batch.sizes[axis]);
  }
  return layout;
}

}  // namespace attentile
