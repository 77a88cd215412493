// The float32 sums that the key-major kernel adds its parts of dQ to.
#pragma once

#include <cstdint>

#include "attention/gpu/launch_arguments.hpp"
#include "base/cuda/tile/parked_tile.cuh"

namespace attentile::cuda::hopper {

// Each warp's 16 queries have a strip of vectors, as in a ParkedTile, but one for every eight
// features and no more. A tile is added by way of shared memory, from where the copy engine does
// the adding while the warp moves on: stage(), fence_shared_writes(), add().
class QuerySums {
 public:
  using Tile = ParkedTile::Tile;

  explicit QuerySums(const LaunchArguments& args)
      : data_(args.scratch<WarpVector>(args.plan.query_sums_offset)),
        strip_vectors_(static_cast<int>(args.plan.query_sum_bytes_per_block / kGroupWarps /
                                        sizeof(WarpVector))) {}

  // Leaving vectors out pays only in a kernel whose last panel is never full.
  template <int kFeatures>
  ATTENTILE_DEVICE void stage(const Tile& tile, int panel, ParkedTile& shared) const {
    wait_for_bulk_reads();
    __syncwarp();
    shared.write(tile, kFeatures % kPanelColumns == 0 ? kVectors : vectors_in(panel));
  }

  ATTENTILE_DEVICE void add(int block, int panel, const ParkedTile& shared) const {
    const unsigned warp = warp_index() % kGroupWarps;
    if (vectors_in(panel) > 0 && elect_one()) {
      start_bulk_add(first_vector(block, warp, panel), shared.strips[warp],
                     vectors_in(panel) * sizeof(WarpVector));
    }
  }

  ATTENTILE_DEVICE Tile read(int block, int panel) const {
    const unsigned warp = threadIdx.x / kWarpThreads % kGroupWarps;
    return ParkedTile::read(first_vector(block, warp, panel), vectors_in(panel));
  }

 private:
  using WarpVector = ParkedTile::WarpVector;
  static constexpr int kVectors = ParkedTile::kVectors;

  ATTENTILE_DEVICE int vectors_in(int panel) const {
    return smaller(strip_vectors_ - panel * kVectors, kVectors);
  }

  ATTENTILE_DEVICE WarpVector* first_vector(int block, int warp, int panel) const {
    return data_ + (int64_t{block} * kGroupWarps + warp) * strip_vectors_ + panel * kVectors;
  }

  WarpVector* data_;
  int strip_vectors_;
};

}  // namespace attentile::cuda::hopper
