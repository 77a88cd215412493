// The shared-memory layout that the copy engine writes and the tensor cores read.
#pragma once

#include "base/host_device.hpp"

namespace attentile {

// A tile of 16-bit elements is cut into panels of 64 columns, which lie one after another.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;

// The byte offset of a row's n-th vector of 16 bytes. Within a panel, the vectors of a row are
// permuted by the row's number, so that a column of vectors meets every bank once in eight rows.
ATTENTILE_HOST_DEVICE constexpr int swizzled_offset(int tile_rows, int row, int vector) {
  return (vector / 8 * tile_rows + row) * kPanelRowBytes + ((vector % 8) ^ (row % 8)) * 16;
}

}  // namespace attentile
