// A QueryBlock's entries for a thread's two queries, in the kernels that compute dQ alone.
#pragma once

#include "attention/gpu/kernel_inputs.cuh"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda::hopper {

struct RowTerms {
  float shift[kThreadRows] = {};
  float reference[kThreadRows] = {};
  float delta[kThreadRows] = {};

  ATTENTILE_DEVICE RowTerms(const KernelInputs& inputs, const RowSpan& rows) {
    const int first_block = inputs.first_block(rows.item, rows.head);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (thread_row(r) >= rows.count) continue;
      const unsigned query = rows.first + thread_row(r);
      const QueryBlock& block = inputs.blocks[first_block + query / QueryBlock::kQueries];
      const unsigned entry = query % QueryBlock::kQueries;
      shift[r] = block.shift[entry];
      reference[r] = block.reference[entry];
      delta[r] = block.delta[entry];
    }
  }
};

}  // namespace attentile::cuda::hopper
