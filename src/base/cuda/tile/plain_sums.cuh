// Sums of a product in ordinary arithmetic, for where the tensor cores gave NaN. They multiply the
// terms that a row lacks by zero, and an infinite float32 meets the zero low part of other numbers.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/key_range.hpp"

namespace attentile::cuda {

ATTENTILE_DEVICE bool is_nan(float x) { return x != x; }

// An element of a factor that is no term of any sum. present() keeps real ones apart from it.
inline constexpr float kAbsent = -0.0F;
ATTENTILE_DEVICE float present(float element) { return element + 0.0F; }
ATTENTILE_DEVICE bool is_absent(float x) { return __float_as_uint(x) == __float_as_uint(kAbsent); }

// A warp's sums for a few rows, with a column for each lane.
template <int kRows>
class PlainSums {
 public:
  struct alignas(16) Scratch {
    float left[kRows][kWarpThreads];
  };

  // `wanted` has a bit for each row whose sum this lane needs.
  ATTENTILE_DEVICE PlainSums(uint32_t wanted, Scratch& scratch)
      : wanted_(wanted), scratch_(scratch) {}

  // Whether more terms could change any sum that the warp needs.
  ATTENTILE_DEVICE bool open() const { return __any_sync(kWholeWarp, wanted_ != 0); }

  // Adds left(row, term) * right(term), each of which is present() or kAbsent.
  template <typename Left, typename Right>
  ATTENTILE_DEVICE void add(Range<int> terms, Left left, Right right) {
#pragma unroll 1
    for (int first = terms.begin; first < terms.end && open(); first += kWarpThreads) {
      const int own = first + lane_index();
#pragma unroll(kRows / 8)
      for (int row = 0; row < kRows; ++row) {
        scratch_.left[row][lane_index()] = own < terms.end ? left(row, own) : kAbsent;
      }
      __syncwarp();
      add_loaded([&](int index) {
        return wanted_ != 0 && first + index < terms.end ? right(first + index) : kAbsent;
      });
      __syncwarp();
    }
  }

  // Calls write(row, sum) for each sum that is needed. The others are NaN, as they were.
  template <typename Write>
  ATTENTILE_DEVICE void finish(Write write) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) scratch_.left[row][lane_index()] = sums_[row];
#pragma unroll 1
    for (uint32_t rest = wanted_; rest != 0; rest &= rest - 1) {
      const int row = __ffs(static_cast<int>(rest)) - 1;
      write(row, scratch_.left[row][lane_index()]);
    }
  }

 private:
  // Each run of terms is summed apart, which keeps the rounding error of a long sum small.
  template <typename Right>
  ATTENTILE_DEVICE void add_loaded(Right right) {
    constexpr int kAtOnce = kRows / 4;  // fewer rows are asked for where registers are short
    float parts[kRows] = {};
#pragma unroll 1
    for (int index = 0; index < kWarpThreads; index += kAtOnce) {
      float y[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) y[i] = right(index + i);
#pragma unroll
      for (int at = 0; at < kRows * kAtOnce; ++at) {
        const float x = scratch_.left[at / kAtOnce][index + at % kAtOnce];
        float& part = parts[at / kAtOnce];
        if (!is_absent(x) && !is_absent(y[at % kAtOnce])) part = fmaf(x, y[at % kAtOnce], part);
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums_[row] += parts[row];
      if (is_nan(sums_[row])) wanted_ &= ~(1U << row);
    }
  }

  uint32_t wanted_;
  Scratch& scratch_;
  float sums_[kRows] = {};
};

}  // namespace attentile::cuda
