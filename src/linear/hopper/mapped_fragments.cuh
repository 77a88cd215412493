// The feature maps on a panel of bfloat16 that a warpgroup holds as fragments.
#pragma once

#include <cstdint>

#include "base/cuda/tile/feature_maps.cuh"
#include "linear/gpu/pieces.cuh"

namespace attentile::cuda::linear_kernels {

ATTENTILE_DEVICE __nv_bfloat162 as_pair(const uint32_t& word) {
  return reinterpret_cast<const __nv_bfloat162&>(word);
}
ATTENTILE_DEVICE uint32_t as_word(const __nv_bfloat162& pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

// exp(min(x, 0)) for both elements of a word, and 1 for a NaN.
ATTENTILE_DEVICE float2 elu_slopes(uint32_t word) {
  const float2 low = unpack_pair<BFloat16>(as_word(__hmin2(as_pair(word), as_pair(0))));
  return {fast_exp2(low.x * kLog2E), fast_exp2(low.y * kLog2E)};
}

// elu(x) + 1 is its slope plus max(x, 0), which takes two instructions for a whole pair.
ATTENTILE_DEVICE uint32_t elu_plus_one_of_pair(uint32_t word) {
  const float2 slopes = elu_slopes(word);
  return as_word(__hadd2(as_pair(pack_pair<BFloat16>(slopes.x, slopes.y)),
                         as_pair(raised_to<BFloat16>(word, 0))));
}

ATTENTILE_DEVICE void clear_outside(SplitFragments<1>& panel, int rows, int columns) {
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    const int count = thread_row(r) < rows ? columns - thread_first_column() : 0;
#pragma unroll
    for (int column = 0; column < kSide; column += 8) {
      uint32_t& word = panel.pieces[0].words[column / 4 + r];
      word = column + 1 < count ? word : column < count ? word & 0xffff : 0;
    }
  }
}

// Applies elu + 1, or else ReLU, to the first `rows` and `columns`. The zeros outside them stay.
ATTENTILE_DEVICE void map_fragments(SplitFragments<1>& panel, bool is_elu, int rows, int columns) {
  auto& words = panel.pieces[0].words;
  if (is_elu) {
#pragma unroll
    for (uint32_t& word : words) word = elu_plus_one_of_pair(word);
    if (min(rows, columns) < kSide) clear_outside(panel, rows, columns);
  } else {
#pragma unroll
    for (uint32_t& word : words) word = raised_to<BFloat16>(word, 0);
  }
}

}  // namespace attentile::cuda::linear_kernels
