// Part of a tensor of any type and strides, as runs along its rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu/simd/run.hpp"
#include "base/matrix_batch.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

class TensorRows {
 public:
  // From the element at `offset` on. The tensor may be absent.
  TensorRows(const Layout& layout, void* data, int64_t offset)
      : layout_(layout), data_(static_cast<std::byte*>(data)), bytes_(size_of(layout.type)) {
    if (data != nullptr) data_ += offset * bytes_;
  }
  // One batch item, with all its heads.
  TensorRows(const Layout& layout, void* data, const BatchShape& batch, int64_t item)
      : TensorRows(layout, data, layout.present() ? layout.batch_offset(batch, item) : 0) {}
  // One head.
  TensorRows(const MatrixBatch& matrix, const MatrixItems& items, int64_t item)
      : TensorRows(matrix.layout, matrix.data, items.offset(matrix.layout, item)) {}

  bool present() const { return layout_.present(); }
  const Layout& layout() const { return layout_; }

  Run row(int64_t head, int64_t row, int64_t column = 0) const {
    const int64_t offset = head * layout_.head + row * layout_.row + column * layout_.column;
    return {data_ + offset * bytes_, layout_.type, layout_.column};
  }

  // These two are of the first head.
  Run at(int64_t index, int64_t column = 0) const { return row(0, index, column); }
  Run first_column() const { return {data_, layout_.type, layout_.row}; }

 private:
  const Layout& layout_;
  std::byte* data_;
  int64_t bytes_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
