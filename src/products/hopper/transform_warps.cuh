// The warps that rewrite steps of the right factor in shared memory, where the tensor cores read
// it. They apply its feature map, and split and transpose float32.
#pragma once

#include <cstdint>

#include "base/cuda/tile/feature_maps.cuh"
#include "products/hopper/block.cuh"

namespace attentile::cuda::products_kernels {

template <typename Block>
class TransformWarps {
 public:
  ATTENTILE_DEVICE TransformWarps(const HopperParameters& parameters, Block& block)
      : parameters_(parameters), factor_(parameters.right), block_(block) {}

  // The warps take the steps in turn. Each keeps to its own stages, so it sees their every phase.
  ATTENTILE_DEVICE void run(int warp) {
    static_assert(Block::kStages % kTransformWarps == 0);
    uint32_t step = warp;
    uint32_t end = 0;
    const int column_step = parameters_.schedule.column_step();
    block_.for_each_task(parameters_, [&](const Task& task) {
      const TileRun run = task.uniform_run();
      end += run.steps * ceil_div(larger(run.live_columns - run.first_column, 0), column_step);
#pragma unroll 1
      for (; static_cast<int>(end - step) > 0; step += kTransformWarps) transform(step);
    });
  }

 private:
  // A lane holds 128 bytes at a time, and the warp half a band.
  static constexpr int kVectors = 8;
  static constexpr int kPieceBytes = kWarpThreads * kPanelRowBytes;

  ATTENTILE_DEVICE void transform(uint32_t step) {
    const int slot = block_.step_ring.slot(step);
    block_.landed[slot].wait(step / Block::kStages % 2);
#pragma unroll 1
    for (int offset = 0; offset < Block::kRightBands * Band::kBytes; offset += kPieceBytes) {
      transform_piece(reinterpret_cast<unsigned char*>(block_.right[slot]) + offset);
    }
    fence_shared_writes();
    block_.step_ring.publish(step);
  }

  // A lane writes one row of the piece.
  ATTENTILE_DEVICE void transform_piece(unsigned char* piece) const {
    const int lane = lane_index();
    const auto own_vector = [&](unsigned char* first, int index) -> uint4& {
      return *reinterpret_cast<uint4*>(first + swizzled_offset(0, lane, index));
    };
    const bool transposes = Block::kFloat32 && factor_.transposed;
    uint32_t words[4 * kVectors];
    if (transposes) {
#pragma unroll
      for (int term = 0; term < 4 * kVectors; ++term) {
        words[term] =
            reinterpret_cast<uint32_t*>(piece + swizzled_offset(0, term, lane / 4))[lane % 4];
      }
      __syncwarp();
    } else {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const uint4 vector = own_vector(piece, i);
        words[4 * i] = vector.x;
        words[4 * i + 1] = vector.y;
        words[4 * i + 2] = vector.z;
        words[4 * i + 3] = vector.w;
      }
    }
    map_words<typename Block::Element>(factor_.map, words);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t* const four = words + 4 * i;
      if (transposes || factor_.map != FeatureMap::none) {
        own_vector(piece, i) = {four[0], four[1], four[2], four[3]};
      }
      if constexpr (Block::kFloat32) {
        own_vector(piece + Band::kBytes, i) = {tf32_low_part(four[0]), tf32_low_part(four[1]),
                                               tf32_low_part(four[2]), tf32_low_part(four[3])};
      }
    }
  }

  const HopperParameters& parameters_;
  const Factor& factor_;
  Block& block_;
};

}  // namespace attentile::cuda::products_kernels
