// The gradient of log_decay over one chunk. The pairs of a key before token t and a query from t on
// are of four kinds, by whether each lies in the chunk or outside it. Pairs that a reset parts are
// left out of the sums, since their weight of 0 would not hide a NaN.
#pragma once

#include <cstdint>

#include "base/key_range.hpp"
#include "linear/gpu/chunk_weights.cuh"

namespace attentile::cuda::linear_kernels {

// In shared memory: what key j gives query i, at [i][j].
using PairTile = float[kSide][kSide + 1];

// In shared memory.
struct DecaySums {
  ChunkWeights weights;
  float of_query[kSide];  // from the keys before the chunk
  float of_key[kSide];    // to the queries after it
  // A bit for each token.
  uint64_t resets;
  uint64_t invalid_decays;

  // For one warp, whose maker has loaded the chunk.
  template <typename Element>
  ATTENTILE_DEVICE void prepare(WeightMaker<Element>& maker) {
    const uint64_t resetting = token_bits(maker.resets(0), maker.resets(1));
    // These would make the weights of the whole chunk NaN.
    const uint64_t invalid = token_bits(maker.drop_invalid_decay(0), maker.drop_invalid_decay(1));
    if (lane_index() == 0) {
      resets = resetting;
      invalid_decays = invalid;
    }
    maker.make(weights);
  }

  // The part of the token's document that lies in the chunk.
  ATTENTILE_DEVICE Range<int> document(int token) const {
    const uint64_t earlier = resets & up_to(token);
    const uint64_t later = resets & ~up_to(token);
    return {earlier != 0 ? kSide - 1 - __clzll(earlier) : 0,
            later != 0 ? __ffsll(later) - 1 : kSide};
  }

  ATTENTILE_DEVICE bool has_invalid_decay(Range<int> tokens) const {
    return !tokens.empty() && invalid_decays >> tokens.begin << (kSide - tokens.size()) != 0;
  }

  // Whether the token sees keys before the chunk, and whether queries after it see the token.
  ATTENTILE_DEVICE bool sees_earlier(int token) const { return (resets & up_to(token)) == 0; }
  ATTENTILE_DEVICE bool is_seen_later(int token) const { return (resets & ~up_to(token)) == 0; }

  // What is left of a sum after the chunk.
  ATTENTILE_DEVICE float faded(float sum) const {
    return resets == 0 ? weights.fading.apply(sum, 0) : 0;
  }

  // Turns pairs[i][t] into what all the keys before t give query i, or, if i is itself before t,
  // into what key i gives the queries after the chunk.
  ATTENTILE_DEVICE void sum_over_keys(PairTile& pairs, int i) const {
    const float to_later = of_key[i];
    float before = sees_earlier(i) ? of_query[i] : 0;
    for_each_token({document(i).begin, kSide}, [&](int t, bool counts) {
      const float pair = pairs[i][t];
      pairs[i][t] = t > i ? to_later : before;
      if (counts) before += pair;
    });
  }

  // After every query's sum_over_keys(). `overlap` is from the keys before the chunk to the queries
  // after it, less the chunk's own decay.
  ATTENTILE_DEVICE float gradient(const PairTile& pairs, int token, float overlap) const {
    const Range<int> own = document(token);
    float sum = faded(overlap);
    for_each_token({is_seen_later(token) ? own.begin : token, own.end}, [&](int i, bool counts) {
      const float term = pairs[i][token];
      if (counts) sum += term;
    });
    const bool is_reset = (resets >> token & 1) != 0;
    return !is_reset && has_invalid_decay(own) ? NAN : sum;
  }

 private:
  static ATTENTILE_DEVICE uint64_t up_to(int token) { return ~uint64_t{0} >> (kSide - 1 - token); }

  // Calls visit(token, whether the range has it). The range is not empty.
  template <typename Visit>
  static ATTENTILE_DEVICE void for_each_token(Range<int> range, Visit visit) {
    constexpr int kRun = 16;
    uint64_t bits = up_to(range.size() - 1) << range.begin;
#pragma unroll 1
    for (int first = 0; first < kSide; first += kRun, bits >>= kRun) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) visit(first + i, (static_cast<uint32_t>(bits) >> i & 1) != 0);
    }
  }

  // Each lane has two tokens.
  static ATTENTILE_DEVICE uint64_t token_bits(bool even, bool odd) {
    const uint64_t own = uint64_t{(even ? 1U : 0U) | (odd ? 2U : 0U)} << 2 * lane_index();
    const uint64_t high = __reduce_or_sync(kWholeWarp, static_cast<uint32_t>(own >> 32));
    return high << 32 | __reduce_or_sync(kWholeWarp, static_cast<uint32_t>(own));
  }
};

}  // namespace attentile::cuda::linear_kernels
