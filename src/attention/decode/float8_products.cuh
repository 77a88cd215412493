// One warp's two products over a float8 cache. Its bytes are loaded as if pairs of them were 16-bit
// elements, and widened in registers.
//
// A word of the keys then holds four neighbouring features of one key. A word of the values holds
// two neighbouring columns of two keys, so one product makes the even columns of each 16, and the
// next one the odd columns.
#pragma once

#include "attention/decode/float8.cuh"
#include "attention/decode/products.cuh"
#include "base/cuda/tile/float8.cuh"

namespace attentile::cuda::decode {

// For queries that went through adapt_queries(). A panel of them meets half a panel of the keys.
template <typename Tier>
requires(Tier::kFloat8 && !Tier::kFloat32) ATTENTILE_DEVICE Scores
    multiply_keys(RowBlock queries, RowBlock keys, int pitch) {
  const uint32_t left = queries.first_step;
  const uint32_t right = keys.first_step;
  Scores scores{};
#pragma unroll Tier::kUnrolling
  for (int panel = 0; panel < pitch; panel += kPanelRowBytes) {
#pragma unroll
    for (int step = 0; step < kPanelRowBytes / 2; step += kStepBytes) {
      uint32_t bytes[4];
      load_matrices(bytes, moved_along(right, panel / 2 + step));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t a[4];
        load_matrices(a, (left ^ (2 * step + i * kStepBytes)) + panel * kBlockRows);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint2 pairs = widen_float8<Float16>(bytes[2 * half + i]);
          const uint32_t b[2] = {pairs.x, pairs.y};
          multiply_add<Float16>(scores.values + 4 * half, a, b);
        }
      }
    }
  }
  return scores;
}

// Leaves the outputs kWeightGain times too large.
template <typename Tier>
requires(Tier::kFloat8 && !Tier::kFloat32) ATTENTILE_DEVICE
    void add_values(Outputs& outputs, Scores weights, const SeenKeys& seen, RowBlock values,
                    int columns) {
  weights.for_each([](float& weight, int, int) { weight *= kWeightGain; });
  Fragments<Float16, DecodeTiles::kWarpKeys> left;
  left.round_from(weights);
  // They put the two keys of each column side by side, and zeros in place of a key that is hidden.
  const auto order = [&](int half) {
    return 0x3120U | (~seen.masks[2 * half] & 0x0404U) | (~seen.masks[2 * half + 1] & 0x4040U);
  };
  const uint32_t orders[2] = {order(0), order(1)};
  const uint32_t right = values.first_step;
  for_each_column_block<kStepBytes>(columns, [&](int column) {
    uint32_t bytes[4];
    load_transposed_matrices(bytes, moved_along(right, Tier::kFirstValueByte + column));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2 early = widen_float8<Float16>(__byte_perm(bytes[2 * i], 0, orders[0]));
      const uint2 late = widen_float8<Float16>(__byte_perm(bytes[2 * i + 1], 0, orders[1]));
      const uint32_t b[4] = {early.x, late.x, early.y, late.y};
      multiply_add<Float16>(outputs.values + column / 2 + 8 * i, left.words, b);
      multiply_add<Float16>(outputs.values + column / 2 + 8 * i + 4, left.words, b + 2);
    }
  });
}

// The four numbers of a word, each of which is exact as one tf32 number.
struct Tf32Four {
  uint32_t words[4];

  ATTENTILE_DEVICE explicit Tf32Four(uint32_t bytes) {
    const uint2 pairs = widen_float8<Float16>(bytes);
    const float2 low = unpack_pair<Float16>(pairs.x);
    const float2 high = unpack_pair<Float16>(pairs.y);
    words[0] = __float_as_uint(low.x);
    words[1] = __float_as_uint(low.y);
    words[2] = __float_as_uint(high.x);
    words[3] = __float_as_uint(high.y);
  }
};

// A panel of the queries meets one step of the keys.
template <typename Tier>
requires(Tier::kFloat8&& Tier::kFloat32) ATTENTILE_DEVICE Scores
    multiply_keys(RowBlock queries, RowBlock keys, int pitch) {
  const uint32_t right = keys.first_step;
  Scores scores{};
  Scores small_terms{};
#pragma unroll 1
  for (int panel = 0; panel < pitch; panel += kPanelRowBytes) {
    Scores large_terms{};  // the tensor cores truncate their sums
    uint32_t bytes[4];
    load_matrices(bytes, moved_along(right, panel / 4));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto features_of = [&](int row) {
        return *reinterpret_cast<const uint4*>(
            queries.data + panel * kBlockRows +
            swizzled_offset(kBlockRows, row, 4 * i + lane_index() % 4));
      };
      const uint4 upper = features_of(lane_index() / 4);
      const uint4 lower = features_of(lane_index() / 4 + 8);
      const Tf32Pairs<8> x(
          {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Tf32Four y(bytes[2 * half + i]);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          multiply_add_tf32(small_terms.values + 4 * half, x.low + 4 * j, y.words + 2 * j);
          multiply_add_tf32(large_terms.values + 4 * half, x.high + 4 * j, y.words + 2 * j);
        }
      }
    }
    scores.for_each([&](float& sum, int r, int column) { sum += large_terms.at(r, column); });
  }
  scores.for_each([&](float& sum, int r, int column) { sum += small_terms.at(r, column); });
  return scores;
}

template <typename Tier>
requires(Tier::kFloat8&& Tier::kFloat32) ATTENTILE_DEVICE
    void add_values(Outputs& outputs, const Scores& weights, const SeenKeys& seen, RowBlock values,
                    int columns) {
  const Tf32Pairs<8> left = split_weights(weights);
  const uint32_t right = values.first_step;
  for_each_column_block<kStepBytes>(columns, [&](int column) {
    uint32_t bytes[4];
    load_transposed_matrices(bytes, moved_along(right, column));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Tf32Four early(bytes[2 * i] & seen.of_pair(0));
      const Tf32Four late(bytes[2 * i + 1] & seen.of_pair(1));
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const uint32_t b[4] = {early.words[odd], early.words[odd + 2], late.words[odd],
                               late.words[odd + 2]};
        float terms[4] = {};
        multiply_add_tf32(terms, left.low, b);
        multiply_add_tf32(terms, left.low + 4, b + 2);
        multiply_add_tf32(terms, left.high, b);
        multiply_add_tf32(terms, left.high + 4, b + 2);
#pragma unroll
        for (int j = 0; j < 4; ++j) outputs.values[column / 2 + 8 * i + 4 * odd + j] += terms[j];
      }
    }
  });
}

}  // namespace attentile::cuda::decode
