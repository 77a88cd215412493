// A block's slice of the state, in the registers of one warpgroup.
#pragma once

#include <cstdint>

#include "linear/gpu/sweep_block.cuh"

namespace attentile::cuda::linear_kernels {

// Rows are the columns of u, and columns those of x.
template <typename Block>
struct HeldState {
  Square panels[Block::kPanels];

  ATTENTILE_DEVICE void read(const Block& block) {
    for (Square& panel : panels) {
      panel.for_each([&](float& value, int, int) { value = block.fresh_state(); });
    }
    if (block.visible.spoiled) return;
    for_each_element(block, block.sweep.start.matrix, block.segment,
                     [](float& value, const float* address) { value = *address; });
  }

  ATTENTILE_DEVICE void write(const Block& block, const HeadView& matrix, int64_t part) {
    for_each_element(block, matrix, part, [](float value, float* address) { *address = value; });
  }

 private:
  // Calls visit(value, address) for each of this thread's elements that the matrix has.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_element(const Block& block, const HeadView& matrix, int64_t part,
                                         Visit visit) {
    const Sweep& sweep = block.sweep;
    const int first_x = unhoisted(block.first_x + thread_first_column());
    const int first_u = block.first_u + thread_row(0);
    const StateBlock<float> stored(sweep, matrix, block.head_id, part, first_x, first_u);
    if (stored.data == nullptr) return;
    const int64_t step = unhoisted(stored.x_stride);
    const int x_count = static_cast<int>(sweep.x_columns) - first_x;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int count = first_u + 8 * r < sweep.u_columns ? x_count : 0;
      float* address = stored.data + 8 * r * stored.u_stride;
#pragma unroll
      for (int x = 0; x < Block::kPanels * kSide; x += 8, address += 8 * step) {
        float* const pair = panels[x / kSide].values + x % kSide / 2 + 2 * r;
        if (x < count) visit(pair[0], address);
        if (x + 1 < count) visit(pair[1], address + step);
      }
    }
  }
};

}  // namespace attentile::cuda::linear_kernels
