// Turns the float8 keys that the loader has brought into 16-bit elements, where they lie.
#pragma once

#include <cstdint>

#include "attention/hopper/latent/block.cuh"
#include "base/cuda/tile/float8.cuh"

namespace attentile::cuda::hopper::latent {

// For a warpgroup. Four lanes read all the bytes of a row before they overwrite any.
template <typename Element, typename Tile>
ATTENTILE_DEVICE void widen(Tile& tile) {
  const unsigned thread = fresh_thread_index() % kGroupThreads;
  // The two rows of eight lanes are swizzled so that neither reads nor writes share a bank.
  const int first_row = thread / kWarpThreads * 8 + (thread / 8 % 4 ^ thread / 4 % 2 * 5);
  const int source = swizzled_offset(kRows, first_row, thread % 4);
  const int target = swizzled_offset(kRows, first_row, thread % 4 * 2);
  const auto at = [&](int panel, int offset) -> uint4& {
    return *reinterpret_cast<uint4*>(tile.panels[panel] + offset);
  };
  const auto widened = [](uint32_t first, uint32_t second) {
    const uint2 low = widen_float8<Element>(first);
    const uint2 high = widen_float8<Element>(second);
    return uint4{low.x, low.y, high.x, high.y};
  };
#pragma unroll 1
  for (int down = 0; down < sizeof(Tail); down += sizeof(Tail) / 2) {
    uint4 narrow[Tile::kPanels];
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel)
      narrow[panel] = at(panel / 2, (down + source) ^ panel % 2 * kPanelColumns);
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      at(panel, down + target) = widened(narrow[panel].x, narrow[panel].y);
      at(panel, (down + target) ^ 16) = widened(narrow[panel].z, narrow[panel].w);
    }
  }
}

}  // namespace attentile::cuda::hopper::latent
