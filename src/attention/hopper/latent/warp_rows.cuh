// Gathers one warp's rows of a tile from anywhere into swizzled panels.
#pragma once

#include <cstdint>

#include "attention/hopper/latent/block.cuh"
#include "base/cuda/ptx/gather.cuh"

namespace attentile::cuda::hopper::latent {

class WarpRows {
 public:
  ATTENTILE_DEVICE explicit WarpRows(int warp)
      : first_(warp * kMostRows), count_(smaller(kMostRows, kRows - first_)) {}

  // The row whose address this lane brings. Spare lanes repeat the last.
  ATTENTILE_DEVICE int own_row() const { return first_ + smaller(lane_index(), count_ - 1); }
  ATTENTILE_DEVICE bool has_own_row() const { return lane_index() < count_; }

  // Starts to copy the rows' columns from `first_column` on, to one tile after another. Null rows,
  // and columns past their `bytes`, become zeros. A vector of one-byte elements waits in the first
  // of the two places that it will fill.
  template <int kElementBytes>
  ATTENTILE_DEVICE void start(const char* own_address, int bytes, int first_column,
                              auto&... tiles) const {
    constexpr int kSourcePanel = kPanelColumns * kElementBytes;
    constexpr int kRowLanes = kSourcePanel / 16;
    const int first_byte = first_column * kElementBytes + lane_index() % kRowLanes * 16;
    for_each_row<kRowLanes>([&](int row, int offset) {
      const auto address = __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own_address), row);
      const int present_bytes = address == 0 ? 0 : bytes - first_byte;
      const char* const source = reinterpret_cast<const char*>(address) + first_byte;
      int byte = 0;
      const auto copy = [&]<typename Tile>(Tile& tile) {
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel, byte += kSourcePanel)
          copy_vector(tile.address() + offset + panel * sizeof(Tail), source + byte,
                      byte < present_bytes);
      };
      (copy(tiles), ...);
    });
  }

 private:
  static constexpr int kMostRows = round_up(ceil_div(kRows, kCopyingWarps), 8);

  // Calls visit(row of the warp's, this lane's byte in a panel), with kRowLanes lanes to a row.
  template <int kRowLanes, typename Visit>
  ATTENTILE_DEVICE void for_each_row(Visit visit) const {
    constexpr int kRowsAtOnce = kWarpThreads / kRowLanes;
    const int vector = lane_index() % kRowLanes * (8 / kRowLanes);
#pragma unroll 1
    for (int eight = 0; eight < count_; eight += 8) {
#pragma unroll
      for (int i = 0; i < 8; i += kRowsAtOnce) {
        const int row = i + lane_index() / kRowLanes;
        visit(eight + row, (first_ + eight) * kPanelRowBytes + swizzled_offset(kRows, row, vector));
      }
    }
  }

  int first_;
  int count_;
};

}  // namespace attentile::cuda::hopper::latent
