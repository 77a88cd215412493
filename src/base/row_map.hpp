// Describes [items, heads, rows, columns] to the copy engine, for tiles of swizzled panels.
#pragma once

#include <cstdint>

#include "base/strided.hpp"
#include "base/swizzle.hpp"

namespace attentile {

// Everything is counted in 16-bit units, so a float32 tensor has twice its columns.
struct RowMap {
  static constexpr int kRank = 4;

  uint64_t sizes[kRank];
  uint64_t stride_bytes[kRank - 1];
  uint32_t box[kRank];

  RowMap(int64_t items, int64_t heads, int64_t rows, int64_t columns, const RowStrides& strides,
         int64_t element_bytes, int tile_rows)
      : sizes{count(columns * element_bytes / 2), count(rows), count(heads), count(items)},
        stride_bytes{count(strides.row * element_bytes), count(strides.head * element_bytes),
                     count(strides.batch * element_bytes)},
        box{kPanelColumns, static_cast<uint32_t>(tile_rows), 1, 1} {}

 private:
  static uint64_t count(int64_t value) { return static_cast<uint64_t>(value); }
};

}  // namespace attentile
