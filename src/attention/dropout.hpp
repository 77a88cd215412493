// Dropout's random bits: a pure function of the seed and the weight's indices, so every back
// end and both passes agree whatever their tiling. Rows and keys are hashed apart, and one
// multiply-add joins a row to a key.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"

namespace attentile {

// A key's hash, which all rows share. It breaks up the progression of a row's bits that the bare
// indices would give.
struct DropoutKey {
  uint32_t word;
};

// Keys below 2^32 all get different words.
ATTENTILE_HOST_DEVICE constexpr DropoutKey dropout_key(int64_t key) {
  uint32_t word =
      static_cast<uint32_t>(key) * 0x9e3779b1U + static_cast<uint32_t>(key >> 32) * 0x85ebca77U;
  word = (word ^ (word >> 16)) * 0x21f0aaadU;
  word = (word ^ (word >> 15)) * 0x735a2d97U;
  return {word ^ (word >> 15)};
}

// No key is negative, and the high half of an int's index then costs nothing.
ATTENTILE_HOST_DEVICE constexpr DropoutKey dropout_key(int key) {
  return dropout_key(int64_t{static_cast<uint32_t>(key)});
}

// The random state of one row: a member of the multiply-add-shift family of hashes, whose high bits
// are pairwise independent. Word is uint32_t, or a vector of them for several rows at once.
template <typename Word>
struct DropoutRow {
  Word factor;  // odd
  Word term;

  // Uniform bits, of which only the high ones are good.
  ATTENTILE_HOST_DEVICE Word bits(DropoutKey key) const { return factor * key.word + term; }
};

// One step of SplitMix64, from a state that `index` is added to.
ATTENTILE_HOST_DEVICE constexpr uint64_t absorb(uint64_t state, int64_t index) {
  state += (static_cast<uint64_t>(index) + 1) * 0x9e3779b97f4a7c15ULL;
  state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9ULL;
  state = (state ^ (state >> 27)) * 0x94d049bb133111ebULL;
  return state ^ (state >> 31);
}

// What the rows of one head share.
struct DropoutHead {
  uint64_t state;

  ATTENTILE_HOST_DEVICE DropoutRow<uint32_t> row(int64_t query) const {
    const uint64_t words = absorb(state, query);
    return {static_cast<uint32_t>(words) | 1, static_cast<uint32_t>(words >> 32)};
  }
};

// `item` numbers the batch in row-major order, and `head` is the query's.
ATTENTILE_HOST_DEVICE DropoutHead dropout_head(int64_t seed, int64_t item, int64_t head) {
  return {absorb(absorb(absorb(0, seed), item), head)};
}

ATTENTILE_HOST_DEVICE DropoutRow<uint32_t> dropout_row(int64_t seed, int64_t item, int64_t head,
                                                       int64_t query) {
  return dropout_head(seed, item, head).row(query);
}

}  // namespace attentile
