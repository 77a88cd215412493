// The float32 sums that the key-major kernel adds its parts of dQ to.
#pragma once

#include <cstdint>

#include "attention/gpu/launch_arguments.hpp"
#include "base/cuda/tile/parked_tile.cuh"

namespace attentile::cuda::hopper {

// Each warp's 16 queries have a strip of vectors, as in a ParkedTile, but one for every eight
// features and no more.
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
    shared.write(tile, kFeatures % kPanelColumns == 0 ? kVectors : vectors_in(panel));
  }

  // For one thread. It returns when the copy engine has read the tile.
  ATTENTILE_DEVICE void add(int block, int panel, const ParkedTile& shared) const {
    if (vectors_in(panel) <= 0) return;
#pragma unroll 1
    for (int warp = 0; warp < kGroupWarps; ++warp) {
      start_bulk_add(first_vector(block, warp, panel), shared.strips[warp],
                     vectors_in(panel) * sizeof(WarpVector));
    }
    wait_for_bulk_reads();
  }

  ATTENTILE_DEVICE Tile read(int block, int panel) const {
    const unsigned warp = threadIdx.x / kWarpThreads % kGroupWarps;
    return ParkedTile::read(first_vector(block, warp, panel), vectors_in(panel));
  }

  // For a warp: some columns of one strip, past the L1 cache.
  template <int kColumns>
  ATTENTILE_DEVICE Accumulator<kColumns> read_strip(int block, int strip, int column) const {
    const WarpVector* const vectors = first_vector(block, strip, 0) + column / 8;
    Accumulator<kColumns> tile;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float4 four =
          column / 8 + i < strip_vectors_ ? __ldcg(&vectors[i][lane_index()]) : float4{};
      tile.at(0, 8 * i) = four.x;
      tile.at(0, 8 * i + 1) = four.y;
      tile.at(1, 8 * i) = four.z;
      tile.at(1, 8 * i + 1) = four.w;
    }
    return tile;
  }

  // For a warp.
  ATTENTILE_DEVICE void zero(int block) const {
    WarpVector* const vectors = first_vector(block, 0, 0);
#pragma unroll 4
    for (int i = 0; i < kGroupWarps * strip_vectors_; ++i) vectors[i][lane_index()] = {};
  }

 private:
  using WarpVector = ParkedTile::WarpVector;
  static constexpr int kVectors = ParkedTile::kVectors;

  ATTENTILE_DEVICE int vectors_in(int panel) const {
    return smaller(strip_vectors_ - panel * kVectors, kVectors);
  }

  ATTENTILE_DEVICE WarpVector* first_vector(unsigned block, unsigned warp, unsigned panel) const {
    const unsigned strip = strip_vectors_;
    return data_ + (warp * strip + panel * kVectors) + uint64_t{block} * (kGroupWarps * strip);
  }

  WarpVector* data_;
  int strip_vectors_;
};

}  // namespace attentile::cuda::hopper
