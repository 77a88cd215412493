// The numbers that each token of a chunk is weighted with.
#pragma once

#include <cstdint>

#include "base/cuda/tile/prefix_sum.cuh"
#include "linear/gpu/pieces.cuh"
#include "linear/sweep_task.hpp"

namespace attentile::cuda::linear_kernels {

static_assert(kChunkTokens == kSide);

// How a sum fades over one chunk. A factor close to 1 is given as 1 and the loss, because its
// rounding error would otherwise be multiplied in again with every chunk.
struct Fading {
  float keep;
  float loss;

  ATTENTILE_DEVICE float apply(float old, float added) const {
    return fmaf(old, keep, fmaf(old, loss, added));
  }
};

struct alignas(16) ChunkWeights {
  // log2 of the decay from where time enters the chunk, as a float and what that misses.
  float level[kSide];
  float level_rest[kSide];
  float from_state[kSide];  // 2^level
  float to_state[kSide];    // the decay from the token to where time leaves, times y_factor
  float x_factor[kSide];
  float y_factor[kSide];
  float x_extra[kSide];  // the normaliser's feature
  float y_extra[kSide];
  float to_sum[kSide];  // to_state times y_extra
  Fading fading;

  // Between this thread's r-th row and one of its columns, which time must reach first.
  ATTENTILE_DEVICE float decay(int r, int column) const {
    return fast_exp2((level[thread_row(r)] - column_entry(level, column)) +
                     (level_rest[thread_row(r)] - column_entry(level_rest, column)));
  }
};

// Makes ChunkWeights with one warp, two tokens a thread, from values that were loaded earlier.
template <typename Element>
class WeightMaker {
 public:
  ATTENTILE_DEVICE WeightMaker(const Sweep& sweep, const HeadId& head_id, int64_t visible_keys)
      : WeightMaker(sweep, sweep.log_decay.offset(head_id), sweep.factors.offset(head_id),
                    visible_keys) {}

  ATTENTILE_DEVICE WeightMaker(const Sweep& sweep, int64_t decay_offset, int64_t factors_offset,
                               int64_t visible_keys)
      : sweep_(sweep),
        visible_keys_(visible_keys),
        decay_offset_(decay_offset),
        row_offset_(factors_offset) {}

  ATTENTILE_DEVICE void load(int64_t first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t token = first + 2 * lane_index() + i;
      decay_bits_[i] = 0;
      if (sweep_.log_decay.present() && token < visible_keys_) {
        const int64_t at = decay_offset_ + token * sweep_.log_decay.layout.row;
        if (decay_is_wide()) {
          decay_bits_[i] = reinterpret_cast<const uint32_t*>(sweep_.log_decay.data)[at];
        } else {
          decay_bits_[i] = reinterpret_cast<const uint16_t*>(sweep_.log_decay.data)[at];
        }
      }
      factors_[i] = static_cast<float>(sweep_.scale);
      extras_[i] = 0;
      if (sweep_.factors.present() && token < (sweep_.packed ? visible_keys_ : sweep_.queries)) {
        factors_[i] = reinterpret_cast<const float*>(sweep_.factors.data)[row_offset_ + token];
        extras_[i] = reinterpret_cast<const float*>(sweep_.extras.data)[row_offset_ + token];
      }
      visible_[i] = token < visible_keys_;
    }
  }

  // Of this thread's i-th token.
  ATTENTILE_DEVICE bool resets(int i) const { return log_decay(i) == -kInfinity; }

  // At any token that this thread has made weights for.
  ATTENTILE_DEVICE bool has_met_reset() const { return met_reset_; }

  // If the decay is NaN or positive, returns true and puts none in its place.
  ATTENTILE_DEVICE bool drop_invalid_decay(int i) {
    if (log_decay(i) <= 0) return false;
    decay_bits_[i] = 0;
    return true;
  }

  // Returns log2 of the chunk's decay.
  ATTENTILE_DEVICE double make(ChunkWeights& weights) {
    const bool reversed = sweep_.reversed();
    float from_state[2] = {1, 1};
    float to_state[2] = {1, 1};
    Fading fading = {1, 0};
    double total = 0;
    if (sweep_.log_decay.present()) {
      double sums[2];
      total = running_sums(sums);
      met_reset_ |= resets(0) | resets(1);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const double level = reversed ? total - sums[i] : sums[i];
        const auto rounded = static_cast<float>(level);
        weights.level[2 * lane_index() + i] = rounded;
        weights.level_rest[2 * lane_index() + i] = static_cast<float>(level - rounded);
        from_state[i] = fast_exp2(rounded);
        to_state[i] = fast_exp2(static_cast<float>(reversed ? sums[i] : total - sums[i]));
      }
      const auto exponent = static_cast<float>(total);
      fading = exponent > -1 ? Fading{1, expm1f(exponent * kLn2)} : Fading{fast_exp2(exponent), 0};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      const float key_extra = visible_[i] ? 1 : 0;
      const float y_factor = reversed ? factors_[i] : 1;
      const float y_extra = reversed ? extras_[i] : key_extra;
      weights.from_state[token] = from_state[i];
      weights.to_state[token] = to_state[i] * y_factor;
      weights.x_factor[token] = reversed ? 1 : factors_[i];
      weights.y_factor[token] = y_factor;
      weights.x_extra[token] = reversed ? key_extra : extras_[i];
      weights.y_extra[token] = y_extra;
      weights.to_sum[token] = to_state[i] * y_factor * y_extra;
    }
    if (lane_index() == 0) weights.fading = fading;
    return total;
  }

 private:
  ATTENTILE_DEVICE bool decay_is_wide() const {
    return sweep_.log_decay.layout.type == ElementType::float32;
  }

  ATTENTILE_DEVICE float log_decay(int i) const {
    const uint32_t bits = decay_bits_[i];
    const float narrow = std::is_same_v<Element, Float16>
                             ? __half2float(__ushort_as_half(static_cast<uint16_t>(bits)))
                             : unpack_pair<BFloat16>(bits).x;
    return decay_is_wide() ? __uint_as_float(bits) : narrow;
  }

  // Anything below the floor gives a weight of exactly 0 too, but would spoil differences of sums.
  ATTENTILE_DEVICE double log2_decay(int i) const {
    constexpr float kFloor = -200;
    const float value = log_decay(i);
    return (value > 0 ? NAN : max_or_nan(value, kFloor)) * 1.4426950408889634;
  }

  // In float64, since weights are exponentials of differences of these. Returns the last.
  ATTENTILE_DEVICE double running_sums(double (&sums)[2]) const {
    const double first = log2_decay(0);
    sums[1] = warp_running_sum(first + log2_decay(1));
    const double before = __shfl_up_sync(kWholeWarp, sums[1], 1);
    sums[0] = lane_index() == 0 ? first : before + first;
    return __shfl_sync(kWholeWarp, sums[1], kWarpThreads - 1);
  }

  const Sweep& sweep_;
  int64_t visible_keys_;
  int64_t decay_offset_;
  int64_t row_offset_;  // in the factors and the extras, which are laid out alike
  uint32_t decay_bits_[2];
  float factors_[2];
  float extras_[2];
  bool visible_[2];
  bool met_reset_ = false;
};

}  // namespace attentile::cuda::linear_kernels
