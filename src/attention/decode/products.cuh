// One warp's two products, of 16 rows with 16 keys. Feature sizes may be known only at run time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/decode/loader.cuh"
#include "base/cuda/ptx/matrix.cuh"
#include "base/cuda/ptx/mma.cuh"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda::decode {

using Scores = Accumulator<DecodeTiles::kWarpKeys>;
using Outputs = Accumulator<DecodeTiles::kMaxColumns>;

// For each of a thread's four keys, all ones if any row of the warp sees it, and else zeros.
// Values are masked by it, because a weight of zero times NaN is NaN.
struct SeenKeys {
  uint32_t masks[4] = {~0U, ~0U, ~0U, ~0U};

  // For a word that holds the first two keys or the last two, each in one half.
  ATTENTILE_DEVICE uint32_t of_pair(int pair) const {
    return __byte_perm(masks[2 * pair], masks[2 * pair + 1], 0x5410);
  }
};

// float32 as the sum of two tf32 numbers, which hold 22 bits between them and have its range.
template <int kCount>
struct Tf32Pairs {
  uint32_t high[kCount];
  uint32_t low[kCount];

  ATTENTILE_DEVICE explicit Tf32Pairs(const uint32_t (&words)[kCount]) {
    constexpr uint32_t kIgnoredBits = 0x1fff;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      high[i] = words[i] & ~kIgnoredBits;
      const float rest = __uint_as_float(words[i]) - __uint_as_float(high[i]);
      low[i] = __float_as_uint(rest) + (kIgnoredBits + 1) / 2;  // so that it is rounded, not cut
    }
  }
};

// One load of matrices takes this much of each of 16 rows.
inline constexpr int kStepBytes = 32;

// Sixteen rows in shared memory.
struct RowBlock {
  const char* data;
  uint32_t first_step;  // this lane's address for such a load

  static ATTENTILE_DEVICE RowBlock of_queries_or_values() {
    return of_lane(lane_index() % 16, lane_index() / 16);
  }
  static ATTENTILE_DEVICE RowBlock of_keys() {
    return of_lane(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2);
  }

  ATTENTILE_DEVICE RowBlock operator+(int bytes) const {
    return {data + bytes, first_step + bytes};
  }

 private:
  static ATTENTILE_DEVICE RowBlock of_lane(int row, int vector) {
    return {shared_memory(),
            shared_address(shared_memory()) + swizzled_offset(kBlockRows, row, vector)};
  }
};

// `pitch` is that of the queries.
template <typename Tier>
requires(!Tier::kFloat8) ATTENTILE_DEVICE Scores
    multiply_keys(RowBlock queries, RowBlock keys, int pitch) {
  using Element = Tier::Element;
  const uint32_t left = queries.first_step;
  const uint32_t right = keys.first_step;
  Scores scores{};
  Scores small_terms{};
#pragma unroll Tier::kUnrolling
  for (int panel = 0; panel < kBlockRows * pitch; panel += kPanelBytes) {
    // The tensor cores truncate their sums, so float32 starts afresh in each panel.
    Scores large_terms{};
#pragma unroll
    for (int step = 0; step < kPanelRowBytes; step += kStepBytes) {
      uint32_t a[4];
      uint32_t b[4];
      load_matrices(a, (left ^ step) + panel);
      load_matrices(b, (right ^ step) + panel);
      if constexpr (std::is_same_v<Element, float>) {
        const Tf32Pairs<4> x(a);
        const Tf32Pairs<4> y(b);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          multiply_add_tf32(small_terms.values + 4 * half, x.low, y.high + 2 * half);
          multiply_add_tf32(large_terms.values + 4 * half, x.high, y.high + 2 * half);
          multiply_add_tf32(small_terms.values + 4 * half, x.high, y.low + 2 * half);
        }
      } else {
        multiply_add<Element>(scores.values, a, b);
        multiply_add<Element>(scores.values + 4, a, b + 2);
      }
    }
    if constexpr (std::is_same_v<Element, float>) {
      scores.for_each([&](float& sum, int r, int column) { sum += large_terms.at(r, column); });
    }
  }
  if constexpr (std::is_same_v<Element, float>) {
    scores.for_each([&](float& sum, int r, int column) { sum += small_terms.at(r, column); });
  }
  return scores;
}

// An offset in a swizzled block, from the first 32 bytes of a row to a later 32.
ATTENTILE_DEVICE uint32_t moved_along(uint32_t offset, int bytes) {
  return (offset ^ bytes % kPanelRowBytes) + bytes / kPanelRowBytes * kPanelBytes;
}

// Calls visit(column) for every kWidth-th of the first `columns`, with constant indices.
template <int kWidth, typename Visit>
ATTENTILE_DEVICE void for_each_column_block(int columns, Visit visit) {
#pragma unroll
  for (int first = 0; first < DecodeTiles::kMaxColumns; first += DecodeTiles::kColumnStep) {
    if (first >= columns) break;
#pragma unroll
    for (int column = 0; column < DecodeTiles::kColumnStep; column += kWidth) visit(first + column);
  }
}

template <typename Tier>
requires(!Tier::kFloat8 && !Tier::kFloat32) ATTENTILE_DEVICE
    void add_values(Outputs& outputs, const Scores& weights, const SeenKeys& seen, RowBlock values,
                    int columns) {
  using Element = Tier::Element;
  Fragments<Element, DecodeTiles::kWarpKeys> left;
  left.round_from(weights);
  const uint32_t masks[2] = {seen.of_pair(0), seen.of_pair(1)};
  const uint32_t right = values.first_step;
  for_each_column_block<16>(columns, [&](int column) {
    uint32_t b[4];
    load_transposed_matrices(b, moved_along(right, column * 2));
#pragma unroll
    for (int i = 0; i < 4; ++i) b[i] &= masks[i % 2];
    multiply_add<Element>(outputs.values + column / 2, left.words, b);
    multiply_add<Element>(outputs.values + column / 2 + 4, left.words, b + 2);
  });
}

// A sum may take its terms in any order. A thread's two terms of each eight are the keys that it
// already has the weights of.
ATTENTILE_DEVICE Tf32Pairs<8> split_weights(const Scores& weights) {
  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = __float_as_uint(weights.at(i % 2, i / 4 * 8 + i / 2 % 2));
  return Tf32Pairs<8>(words);
}

template <typename Tier>
requires(!Tier::kFloat8 && Tier::kFloat32) ATTENTILE_DEVICE
    void add_values(Outputs& outputs, const Scores& weights, const SeenKeys& seen, RowBlock values,
                    int columns) {
  const Tf32Pairs<8> left = split_weights(weights);
  uint32_t rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int key = i / 2 * 8 + thread_first_column() + i % 2;
    rows[i] = swizzled_offset(kBlockRows, key, lane_index() / 16) + lane_index() / 4 % 4 * 4;
  }
  for_each_column_block<8>(columns, [&](int column) {
    uint32_t b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      b[i] = *reinterpret_cast<const uint32_t*>(values.data + moved_along(rows[i], column * 4)) &
             seen.masks[i];
    }
    const Tf32Pairs<4> right(b);
    float terms[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply_add_tf32(terms, left.low + 4 * half, right.high + 2 * half);
      multiply_add_tf32(terms, left.high + 4 * half, right.low + 2 * half);
    }
    multiply_add_tf32(terms, left.high, right.high);
    multiply_add_tf32(terms, left.high + 4, right.high + 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) outputs.values[column / 2 + i] += terms[i];
  });
}

}  // namespace attentile::cuda::decode
