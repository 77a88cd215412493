// Gathers one warp's rows of a tile from anywhere into swizzled panels.
#pragma once

#include <cstdint>

#include "attention/hopper/latent/block.cuh"

namespace attentile::cuda::hopper::latent {

class WarpRows {
 public:
  ATTENTILE_DEVICE explicit WarpRows(int warp)
      : first_(warp * kMostRows), count_(smaller(kMostRows, kRows - first_)) {}

  // The row whose address this lane brings. Spare lanes repeat the last.
  ATTENTILE_DEVICE int own_row() const { return first_ + smaller(lane_index(), count_ - 1); }
  ATTENTILE_DEVICE bool has_own_row() const { return lane_index() < count_; }

  // Starts to copy the rows from `first_byte` on, to one tile after another. Null rows, and what
  // lies past their `bytes`, become zeros.
  ATTENTILE_DEVICE void start(const char* own_address, int bytes, int first_byte,
                              auto&... tiles) const {
    first_byte += lane_index() % kRowLanes * 16;
    for_each_row([&](int row, int offset) {
      const auto address = __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own_address), row);
      const int present_bytes = address == 0 ? 0 : bytes - first_byte;
      const char* const source = reinterpret_cast<const char*>(address) + first_byte;
      int byte = 0;
      const auto copy = [&]<typename Tile>(Tile& tile) {
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel, byte += kPanelRowBytes)
          copy_vector(tile.address() + offset + panel * sizeof(Tail), source + byte,
                      byte < present_bytes);
      };
      (copy(tiles), ...);
    });
  }

  // Brings the rows that are not null into the L2 cache.
  ATTENTILE_DEVICE void prefetch(const char* own_address, int bytes, int first_byte = 0) const {
#pragma unroll
    for (int byte = first_byte; byte < 2 * LatentPlan::kKeyFeatures; byte += kPanelRowBytes)
      prefetch_line(own_address + byte, own_address != nullptr && byte < bytes && has_own_row());
  }

  // Sets the bits of the warp's rows, which are whole bytes.
  ATTENTILE_DEVICE void mark(uint64_t& bits, bool own_bit) const {
    const unsigned votes = __ballot_sync(kWholeWarp, own_bit);
    if (has_own_row() && lane_index() % 8 == 0)
      reinterpret_cast<uint8_t*>(&bits)[own_row() / 8] = votes >> lane_index();
  }

 private:
  static constexpr int kMostRows = round_up(ceil_div(kRows, kCopyingWarps), 8);
  static constexpr int kRowLanes = kPanelRowBytes / 16;

  // Calls visit(row of the warp's, this lane's byte in a panel).
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_row(Visit visit) const {
#pragma unroll 1
    for (int eight = 0; eight < count_; eight += 8) {
#pragma unroll
      for (int i = 0; i < 8; i += kWarpThreads / kRowLanes) {
        const int row = i + lane_index() / kRowLanes;
        visit(eight + row, (first_ + eight) * kPanelRowBytes +
                               swizzled_offset(kRows, row, lane_index() % kRowLanes));
      }
    }
  }

  int first_;
  int count_;
};

}  // namespace attentile::cuda::hopper::latent
