// The product of bfloat16 fragments with tiles of the same features.
#pragma once

#include "linear/gpu/pieces.cuh"

namespace attentile::cuda::linear_kernels {

// Starts result = a b^T or result += a b^T, over the columns of kPanels panels. It runs until
// result.finish().
template <int kPanels>
ATTENTILE_DEVICE void start_panel_product(Square& result, Into into,
                                          SplitFragments<1> (&a)[kPanels], const SplitPanel<1>* b) {
#pragma unroll
  for (auto& panel : a) panel.pieces[0].pin_all();
  if (into == Into::add) result.pin_all();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * kPanels; ++step) {
    Wgmma<kSide>::from_registers<BFloat16, false>(
        result.values, a[step / 4].pieces[0].words + step % 4 * 4,
        b[step / 4].pieces[0].over_columns().descriptor(step % 4), into == Into::add || step > 0);
  }
  wgmma_commit();
}

}  // namespace attentile::cuda::linear_kernels
