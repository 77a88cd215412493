// A decay for each feature, within a block of 16 tokens and 16 features that one warp holds.
//
// What token j wrote reaches a later token i times the decays of tokens j + 1 to i. A matrix
// product needs that as a factor of i times a factor of j, and neither may exceed 1, since decays
// have no bound. Let the highest bit in which i and j differ be the pair's level. The two then lie
// in neighbouring runs of 2^level tokens, and the decays are split where those runs meet. So one
// scaled copy of the tokens serves all pairs of a level, and only products of decays are needed.
#pragma once

#include "base/cuda/ptx/mma.cuh"
#include "delta/hopper/two_pieces.cuh"

namespace attentile::cuda::delta_kernels::backward {

inline constexpr int kBlockLevels = 4;

// A block in the accumulators' layout.
using Block = Accumulator<16>;

// Calls run<level>() for each level, from the lowest.
template <typename Run>
ATTENTILE_DEVICE void for_each_level(Run run) {
  run.template operator()<0>();
  run.template operator()<1>();
  run.template operator()<2>();
  run.template operator()<3>();
}

// The tokens are the block's rows, or else its columns. It starts with runs of one token.
template <bool kTokensInRows>
struct BlockDecays {
  Block from_start;  // the decays from the start of a token's run, and its own
  Block to_end;      // those after it in its run
  Block total;       // those of its whole run

  ATTENTILE_DEVICE explicit BlockDecays(const Block& decays) : from_start(decays), total(decays) {
    to_end.for_each([](float& value, int, int) { value = 1; });
  }

  // Whether the token of value i lies in the later run of its pair.
  template <int kLevel>
  static ATTENTILE_DEVICE bool is_later(int i) {
    return (i & value_bit(kLevel)) != 0 || (lane_index() & lane_bit(kLevel)) != 0;
  }

  // The token's share of the decay of a pair of this level, which must be the current one.
  template <int kLevel>
  ATTENTILE_DEVICE float factor(int i) const {
    return is_later<kLevel>(i) ? from_start.values[i] : to_end.values[i];
  }

  // Joins each two runs of 2^kLevel tokens.
  template <int kLevel>
  ATTENTILE_DEVICE void join() {
    constexpr int kJoined = kLevel > 0 ? value_bit(0) : 0;  // such values have the same total
    float other[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (lane_bit(kLevel) == 0) {
        other[i] = total.values[i ^ value_bit(kLevel)];
      } else {
        other[i] = (i & kJoined) != 0
                       ? other[i & ~kJoined]
                       : __shfl_xor_sync(kWholeWarp, total.values[i], lane_bit(kLevel));
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      from_start.values[i] *= is_later<kLevel>(i) ? other[i] : 1.0F;
      to_end.values[i] *= is_later<kLevel>(i) ? 1.0F : other[i];
      total.values[i] *= other[i];
    }
  }

  ATTENTILE_DEVICE void join_all() {
    for_each_level([&]<int kLevel>() { this->template join<kLevel>(); });
  }

 private:
  // A bit of the token's number is a bit of either the value's index or the lane's.
  static ATTENTILE_HOST_DEVICE constexpr int value_bit(int level) {
    if (kTokensInRows) return level == 3 ? 2 : 0;
    return level == 0 ? 1 : level == 3 ? 4 : 0;
  }
  static ATTENTILE_HOST_DEVICE constexpr int lane_bit(int level) {
    if (value_bit(level) != 0) return 0;
    return kTokensInRows ? 4 << level : level;
  }
};

ATTENTILE_DEVICE Block operator*(const Block& a, const Block& b) {
  Block product;
#pragma unroll
  for (int i = 0; i < 8; ++i) product.values[i] = a.values[i] * b.values[i];
  return product;
}

template <typename Element>
ATTENTILE_DEVICE Block unpack_block(const uint32_t (&words)[4]) {
  Block block;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_pair<Element>(words[i]);
    block.values[2 * i] = pair.x;
    block.values[2 * i + 1] = pair.y;
  }
  return block;
}

// A quarter of a block, of 8 x 8, in two pieces. They are bfloat16 whatever the inputs' type, for
// its range.
struct Quarter {
  uint32_t high = 0;
  uint32_t low = 0;
};

struct SplitBlock {
  Quarter quarters[2][2];  // by half of the rows and of the columns

  SplitBlock() = default;
  ATTENTILE_DEVICE explicit SplitBlock(const Block& block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Quarter& quarter = quarters[i % 2][i / 2];
      split_pair<BFloat16>(block.values[2 * i], block.values[2 * i + 1], quarter.high, quarter.low);
    }
  }
};

// sums (16 x 8) += [upper; lower] b^T, where each of the three is 8 x 16.
ATTENTILE_DEVICE void add_row_products(float* sums, const Quarter (&upper)[2],
                                       const Quarter (&lower)[2], const Quarter (&b)[2]) {
  const uint32_t a_high[] = {upper[0].high, lower[0].high, upper[1].high, lower[1].high};
  const uint32_t a_low[] = {upper[0].low, lower[0].low, upper[1].low, lower[1].low};
  const uint32_t b_high[] = {b[0].high, b[1].high};
  const uint32_t b_low[] = {b[0].low, b[1].low};
  multiply_add<BFloat16>(sums, a_low, b_high);
  multiply_add<BFloat16>(sums, a_high, b_low);
  multiply_add<BFloat16>(sums, a_high, b_high);
}

// sums (16 x 16) += a b^T.
ATTENTILE_DEVICE void add_row_products(float* sums, const SplitBlock& a, const SplitBlock& b) {
  add_row_products(sums, a.quarters[0], a.quarters[1], b.quarters[0]);
  add_row_products(sums + 4, a.quarters[0], a.quarters[1], b.quarters[1]);
}

}  // namespace attentile::cuda::delta_kernels::backward
