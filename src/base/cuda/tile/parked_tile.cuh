// An accumulator in shared or global memory.
#pragma once

#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda {

// It keeps the order of a warpgroup's registers, so a warp touches 512 contiguous bytes at a time.
// Those hold eight columns of its 16 rows.
struct ParkedTile {
  using Tile = Accumulator<kPanelColumns>;
  using WarpVector = float4[kWarpThreads];
  static constexpr int kVectors = Tile::kValues / 4;

  WarpVector strips[kGroupWarps][kVectors];

  ATTENTILE_DEVICE void write(const Tile& tile, int vectors = kVectors) {
    const unsigned thread = fresh_thread_index();
    WarpVector* const strip = strips[thread / kWarpThreads % kGroupWarps];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float* const four = tile.values + 4 * i;
      if (i < vectors) strip[i][thread % kWarpThreads] = {four[0], four[1], four[2], four[3]};
    }
  }

  ATTENTILE_DEVICE Tile read() const {
    return read(strips[threadIdx.x / kWarpThreads % kGroupWarps], kVectors);
  }

  static ATTENTILE_DEVICE Tile read(const WarpVector* strip, int vectors) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 vector = i < vectors ? strip[i][lane_index()] : float4{};
      tile.values[4 * i] = vector.x;
      tile.values[4 * i + 1] = vector.y;
      tile.values[4 * i + 2] = vector.z;
      tile.values[4 * i + 3] = vector.w;
    }
    return tile;
  }
};

}  // namespace attentile::cuda
