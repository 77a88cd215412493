// The product of bfloat16 fragments with a vector, in four mma instead of 64 multiply-adds.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/mma.cuh"
#include "linear/gpu/pieces.cuh"

namespace attentile::cuda::linear_kernels {

// A warp's right operand: 64 numbers in each of eight columns.
struct VectorFragments {
  uint32_t words[kSide / 8];

  // Adds the products with an even column and with an odd one to each of this thread's rows.
  ATTENTILE_DEVICE void add_product(const SplitFragments<1>& left,
                                    float (&totals)[kThreadRows]) const {
    float sums[4] = {};
#pragma unroll
    for (int step = 0; step < kSide / 16; ++step) {
      multiply_add<BFloat16>(sums, left.pieces[0].words + 4 * step, words + 2 * step);
    }
    totals[0] += sums[0] + sums[1];
    totals[1] += sums[2] + sums[3];
  }
};

// In shared memory: 64 numbers as two bfloat16 pieces each. The pieces take turns in the columns of
// the product, so every thread gets both sums of its rows.
class alignas(16) SplitVector {
 public:
  ATTENTILE_DEVICE void set(unsigned index, int piece, float value) {
    float unused = 0;
    const uint32_t high = take_piece(value, unused);
    const uint32_t low = take_piece(value, unused);
    pieces_[piece][index % 8 / 2][index / 8 * 2 + index % 2] = piece == 0 ? high : low;
  }

  ATTENTILE_DEVICE VectorFragments load() const {
    const auto* const own =
        reinterpret_cast<const uint4*>(pieces_[lane_index() / 4 % 2][lane_index() % 4]);
    const uint4 low = own[0];
    const uint4 high = own[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

 private:
  uint16_t pieces_[2][4][kSide / 4];
};

// Adds the sums of this thread's rows.
ATTENTILE_DEVICE void add_row_sums(const SplitFragments<1>& matrix, float (&totals)[kThreadRows]) {
  constexpr uint32_t kTwoHalves = 0x3f003f00;
  VectorFragments ones;
  for (uint32_t& word : ones.words) word = kTwoHalves;
  ones.add_product(matrix, totals);
}

}  // namespace attentile::cuda::linear_kernels
