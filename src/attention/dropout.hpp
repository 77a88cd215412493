// Dropout's random bits: a pure function of the seed and the weight's indices, so every back
// end and both passes agree whatever their tiling.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"

namespace attentile {

// The random state of one row. Word is uint32_t, or a vector of them for several rows at once.
template <typename Word>
struct DropoutRow {
  Word first;
  Word second;

  // Uniform bits, the high ones best. Two rows' streams are unrelated unless both words agree.
  ATTENTILE_HOST_DEVICE Word bits(int64_t key) const {
    const auto low = static_cast<uint32_t>(key);
    const auto high = static_cast<uint32_t>(key >> 32);
    Word mixed = first + (low * 0x9e3779b1U + high * 0x85ebca77U);
    mixed = (mixed ^ (mixed >> 16)) * 0x21f0aaadU;
    mixed = (mixed ^ (mixed >> 15) ^ second) * 0x735a2d97U;
    return (mixed ^ (mixed >> 15)) * 0x846ca68bU;
  }
};

// One step of SplitMix64, from a state that `index` is added to.
ATTENTILE_HOST_DEVICE constexpr uint64_t absorb(uint64_t state, int64_t index) {
  state += (static_cast<uint64_t>(index) + 1) * 0x9e3779b97f4a7c15ULL;
  state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9ULL;
  state = (state ^ (state >> 27)) * 0x94d049bb133111ebULL;
  return state ^ (state >> 31);
}

// `item` numbers the batch in row-major order, and `head` is the query's.
ATTENTILE_HOST_DEVICE DropoutRow<uint32_t> dropout_row(int64_t seed, int64_t item, int64_t head,
                                                       int64_t query) {
  const uint64_t state = absorb(absorb(absorb(absorb(0, seed), item), head), query);
  return {static_cast<uint32_t>(state), static_cast<uint32_t>(state >> 32)};
}

}  // namespace attentile
