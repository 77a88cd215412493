// A swizzled matrix in shared memory, and the views of it that the tensor cores take.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "base/cuda/ptx/bulk_copy.cuh"
#include "base/key_range.hpp"
#include "base/strided.hpp"
#include "base/swizzle.hpp"

namespace attentile::cuda {

// An operand whose product runs over kDepth of the tile's columns, or else of its rows.
template <int kTileRows, int kDepth, bool kOverRows>
struct SharedOperand {
  static constexpr int kSteps = kDepth / 16;
  static constexpr bool kTransposed = kOverRows;
  static constexpr int kPanelBytes = kTileRows * kPanelRowBytes;

  uint32_t address;

  ATTENTILE_DEVICE uint32_t descriptor(int step) const {
    const int offset =
        kOverRows ? step * 16 * kPanelRowBytes : step / 4 * kPanelBytes + step % 4 * 32;
    return address / 16 + (offset / 16 + (kPanelBytes / 16 << 16));
  }
};

template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static_assert(kRows % 8 == 0 && kColumns % 16 == 0);

  unsigned char panels[kPanels][kRows * kPanelRowBytes];

  ATTENTILE_DEVICE uint32_t address() const { return shared_address(panels); }

  // As A, 64 rows from `first_row` on; as B, the transpose of N of them.
  ATTENTILE_DEVICE SharedOperand<kRows, kColumns, false> over_columns(int first_row = 0) const {
    return {address() + first_row * kPanelRowBytes};
  }

  // As A, the transpose of one panel; as B, N columns from that panel on.
  ATTENTILE_DEVICE SharedOperand<kRows, kRows, true> over_rows(int panel = 0) const {
    return {address() + panel * kRows * kPanelRowBytes};
  }

  // For one thread. `done` must have been told to expect sizeof(SharedTile) bytes. Whatever lies
  // outside the tensor arrives as zeros.
  ATTENTILE_DEVICE void load(const CUtensorMap& map, const RowSpan& rows, Barrier& done) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_box(panels[panel], map, {panel * kPanelColumns, rows.first, rows.head, rows.item}, done);
    }
  }

  // For one thread, as one group of stores; see store_box. Only the tensor's own end cuts the rows
  // short, not `rows.count`.
  ATTENTILE_DEVICE void start_store(const CUtensorMap& map, const RowSpan& rows) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      store_box(map, {panel * kPanelColumns, rows.first, rows.head, rows.item}, panels[panel]);
    }
    commit_bulk_stores();
  }

  static ATTENTILE_DEVICE void prefetch(const CUtensorMap& map, const RowSpan& rows) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      prefetch_box(map, {panel * kPanelColumns, rows.first, rows.head, rows.item});
    }
  }

  // For a warp: zeroes each row in `rows` for which doomed(row) is true.
  template <typename Doomed>
  ATTENTILE_DEVICE void zero_rows(Range<int> rows, Doomed doomed) {
#pragma unroll 1
    for (int row = rows.begin + lane_index() / 8; row < rows.end; row += kWarpThreads / 8) {
      if (!doomed(row)) continue;
#pragma unroll
      for (auto& panel : panels)
        reinterpret_cast<uint4*>(panel + row * kPanelRowBytes)[lane_index() % 8] = {};
    }
  }
};

}  // namespace attentile::cuda
