// dQ in float32, while blocks that own keys add it up. It lies in the order of their registers, so
// that each atomic instruction of a warp covers one whole cache line.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "base/cuda/tile/warp_product.cuh"

namespace attentile::cuda::portable {

struct QuerySums {
  float* data;  // null if dQ is not summed
  int features;

  QuerySums(const LaunchArguments& args, bool wanted)
      : data(wanted ? args.scratch<float>(args.plan.query_sums_offset) : nullptr),
        features(static_cast<int>(args.plan.query_sum_bytes_per_block / QueryBlock::kQueries /
                                  sizeof(float))) {}

  // This thread's first value of a slab, numbered over all QueryBlocks; the next is kWarpThreads
  // on.
  ATTENTILE_DEVICE float* of_slab(int64_t slab, int first_column) const {
    return data + (slab * features + first_column) * kSlabRows + lane_index();
  }

  ATTENTILE_DEVICE Accumulator<kPanelColumns> read(int block, int panel) const {
    const float* const sums =
        of_slab(int64_t{block} * kGroupWarps + thread_row(0) / kSlabRows, panel * kPanelColumns);
    Accumulator<kPanelColumns> tile;
#pragma unroll
    for (int i = 0; i < tile.kValues; ++i) tile.values[i] = sums[i * kWarpThreads];
    return tile;
  }

  template <int kSlabs, int kColumns>
  ATTENTILE_DEVICE void add(const WarpMatrix<kSlabs, kColumns>& terms, int64_t first_slab,
                            int first_column) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      float* const sums = of_slab(first_slab + slab, first_column);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        atomicAdd(sums + i * kWarpThreads, terms.slabs[slab].values[i]);
    }
  }
};

}  // namespace attentile::cuda::portable
