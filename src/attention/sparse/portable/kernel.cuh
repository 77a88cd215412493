// How the three kernels are launched.
#pragma once

#include "attention/plans/portable_tiles.hpp"
#include "attention/sparse/gpu/row_inputs.cuh"
#include "attention/sparse/portable/launches.hpp"
#include "attention/sparse/portable/warp.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::listed::portable {

template <typename Element>
inline constexpr Caps kCapsOf = kIsFloat32<Element> ? Caps::accurate : Caps::either;

// A Block has the type Parameters, is made from those, and has run().
template <typename Block, int kMostWarps, typename SpillPolicy>
__global__ void __launch_bounds__(kMostWarps* kWarpThreads, 1)
    sparse_portable(const __grid_constant__ typename Block::Parameters parameters) {
  Block(parameters).run();
}

template <template <typename> class Block, SparseKernel kKernel, typename Parameters>
void launch_blocks(const Arguments& args, const GatherBlock& block, int64_t blocks,
                   const Parameters& parameters) {
  const LaunchConfig config{.blocks = blocks,
                            .threads = block.warps() * kWarpThreads,
                            .shared_bytes = static_cast<size_t>(block.shared_bytes()),
                            .shared_limit = kPortableLeastSharedBytes};
  void* const stream = args.dense.stream;
  with_any_element(args.problem.dense.type(), [&]<typename Element>() {
    constexpr int kWarps = GatherBlock::most_warps(kKernel);
    if constexpr (kIsFloat32<Element> && kWarps < GatherBlock::kMostSlices) {
      // Past 512 features, one more slice leaves each thread a third fewer registers.
      if (block.warps() > kWarps) {
        return launch_kernel<sparse_portable<Block<Element>, GatherBlock::kMostSlices, MaySpill>>(
            config, stream, parameters);
      }
    }
    launch_kernel<sparse_portable<Block<Element>, kWarps, void>>(config, stream, parameters);
  });
}

}  // namespace attentile::cuda::listed::portable
