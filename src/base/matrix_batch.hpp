// A batch of strided matrices, whose batch axes and heads count as one run of items.
#pragma once

#include <cstdint>

#include "base/layout.hpp"

namespace attentile {

struct MatrixItems {
  BatchShape batch;
  int64_t heads = 1;

  ATTENTILE_HOST_DEVICE int64_t count() const { return batch.count() * heads; }

  ATTENTILE_HOST_DEVICE int64_t offset(const Layout& layout, int64_t item) const {
    return layout.batch_offset(batch, item / heads) + item % heads * layout.head;
  }
};

template <typename T>
struct MatrixItem {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  ATTENTILE_HOST_DEVICE T& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

struct MatrixBatch {
  void* data = nullptr;
  Layout layout;

  template <typename T>
  ATTENTILE_HOST_DEVICE MatrixItem<T> item(const MatrixItems& items, int64_t index) const {
    return {static_cast<T*>(data) + items.offset(layout, index), layout.row, layout.column};
  }

  ATTENTILE_HOST_DEVICE MatrixBatch transposed() const {
    MatrixBatch result = *this;
    result.layout.row = layout.column;
    result.layout.column = layout.row;
    return result;
  }
};

}  // namespace attentile
