// Turns the float8 keys that WarpRows has gathered into 16-bit elements, where they lie.
#pragma once

#include <cstdint>

#include "attention/hopper/latent/block.cuh"
#include "base/cuda/tile/float8.cuh"

namespace attentile::cuda::hopper::latent {

// For a warpgroup. Each vector becomes two, of which the first takes its place.
template <typename Element, typename Tile>
ATTENTILE_DEVICE void widen(Tile& tile) {
  constexpr int kRowThreads = kPanelColumns / 16;
  const unsigned thread = fresh_thread_index() % kGroupThreads;
  const auto at = [&](int panel, int offset) -> uint4& {
    return *reinterpret_cast<uint4*>(tile.panels[panel] + offset);
  };
  const auto widened = [](uint32_t first, uint32_t second) {
    const uint2 low = widen_float8<Element>(first);
    const uint2 high = widen_float8<Element>(second);
    return uint4{low.x, low.y, high.x, high.y};
  };
#pragma unroll 1
  for (int offset = swizzled_offset(kRows, thread / kRowThreads, thread % kRowThreads * 2);
       offset < sizeof(Tail); offset += kGroupThreads / kRowThreads * kPanelRowBytes) {
    uint4 narrow[Tile::kPanels];
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) narrow[panel] = at(panel, offset);
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      at(panel, offset) = widened(narrow[panel].x, narrow[panel].y);
      at(panel, offset ^ 16) = widened(narrow[panel].z, narrow[panel].w);
    }
  }
}

}  // namespace attentile::cuda::hopper::latent
