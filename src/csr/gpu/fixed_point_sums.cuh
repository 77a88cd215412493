// Sums whose bits do not depend on the order of their terms, because they are 64-bit integers. Each
// one's unit follows from its own largest term.
#pragma once

#include <cstdint>

#include "csr/gpu/threads.cuh"

namespace attentile::cuda::csr_kernels {

// First every term is announced, and then, after a barrier, every term is added.
template <bool kShared>
struct FixedPointSums {
  unsigned long long* totals;  // under an infinite peak, the signs of the infinities
  uint32_t* peaks;
  int bits;  // that the largest term takes up

  ATTENTILE_DEVICE void clear(int slot) const {
    totals[slot] = 0;
    peaks[slot] = 0;
  }

  ATTENTILE_DEVICE void announce(int slot, float value) const {
    atomicMax(peaks + slot, magnitude_of(value));
  }

  ATTENTILE_DEVICE void add(int slot, uint32_t peak, float value) const {
    auto* const halves = reinterpret_cast<uint32_t*>(totals + slot);
    const uint32_t magnitude = magnitude_of(value);
    if (peak >= kInfiniteBits) {
      if (magnitude == kInfiniteBits) atomicOr(halves, value > 0 ? kPositive : kNegative);
      return;
    }
    const int shift = exponent_of(magnitude) - exponent_of(peak) + bits - kMantissaBits;
    const int64_t mantissa = magnitude - (exponent_of(magnitude) - 1) * kLeadingOne;
    const int64_t size = shift >= 0 ? mantissa << shift : mantissa >> smaller(-shift, 31);
    const auto units = static_cast<unsigned long long>(value < 0 ? -size : size);
    if constexpr (kShared) {
      // Shared memory has no native 64-bit addition.
      const auto low = static_cast<uint32_t>(units);
      const bool carries = atomicAdd(halves, low) + low < low;
      atomicAdd(halves + 1, static_cast<uint32_t>(units >> 32) + carries);
    } else {
      atomicAdd(totals + slot, units);
    }
  }

  ATTENTILE_DEVICE float value(int slot) const {
    const uint32_t peak = peaks[slot];
    const auto units = static_cast<int64_t>(totals[slot]);
    if (peak > kInfiniteBits) return kNan;
    if (peak == kInfiniteBits) {
      return units == kPositive ? kInfinity : units == kNegative ? -kInfinity : kNan;
    }
    return ldexpf(static_cast<float>(units), exponent_of(peak) - kExponentBias + 1 - bits);
  }

 private:
  static constexpr uint32_t kInfiniteBits = 0x7f800000;
  static constexpr int kMantissaBits = 24;
  static constexpr uint32_t kLeadingOne = 1U << (kMantissaBits - 1);
  static constexpr int kExponentBias = 127;
  static constexpr uint32_t kPositive = 1;
  static constexpr uint32_t kNegative = 2;

  ATTENTILE_DEVICE static uint32_t magnitude_of(float value) {
    return __float_as_uint(value) & 0x7fffffffU;
  }
  // Denormals have the unit of the smallest normal numbers.
  ATTENTILE_DEVICE static int exponent_of(uint32_t magnitude) {
    return larger(static_cast<int>(magnitude / kLeadingOne), 1);
  }
};

}  // namespace attentile::cuda::csr_kernels
