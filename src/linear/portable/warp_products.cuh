// Linear attention's products with mma.sync. Each warp reads the right operand for itself.
#pragma once

#include "base/cuda/ptx/mma.cuh"
#include "linear/gpu/pieces.cuh"

namespace attentile::cuda::linear_kernels {

struct WarpProducts {
  static constexpr bool kHopper = false;

  static ATTENTILE_DEVICE void publish() {}

  template <Over kOver, int kPieces>
  static ATTENTILE_DEVICE Square multiply(const SplitFragments<kPieces>& a,
                                          const SplitPanel<kPieces>& b) {
    Square result;
    result.clear();
    for_each_term<kPieces>([&](int right, int step, int first_left, int end_left) {
#pragma unroll
      for (int column = 0; column < kSide; column += 16) {
        uint32_t words[4];
        if constexpr (kOver == Over::rows) {
          load_transposed_matrices(words,
                                   quarter_address<true>(b.pieces[right], step * 16, column));
        } else {
          load_matrices(words, quarter_address<false>(b.pieces[right], column, step * 16));
        }
#pragma unroll
        for (int left = first_left; left < end_left; ++left) {
          multiply_add<BFloat16>(result.values + column / 2, a.pieces[left].words + 4 * step,
                                 words);
          multiply_add<BFloat16>(result.values + column / 2 + 4, a.pieces[left].words + 4 * step,
                                 words + 2);
        }
      }
    });
    return result;
  }

  template <int kPieces, typename Meanwhile>
  static ATTENTILE_DEVICE Square multiply_shared(const SplitPanel<kPieces>& a,
                                                 const SplitPanel<kPieces>& b,
                                                 Meanwhile meanwhile) {
    meanwhile();
    SplitFragments<kPieces> left;
    left.load(a);
    return multiply<Over::columns>(left, b);
  }
};

}  // namespace attentile::cuda::linear_kernels
