// Packed sequences, as the caller's offsets describe them.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"
#include "base/key_range.hpp"
#include "base/strided.hpp"

namespace attentile::varlen {

// The caller's cumulative lengths, which may hold anything.
struct Offsets {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  ATTENTILE_HOST_DEVICE int64_t operator[](int64_t index) const {
    return wide ? static_cast<const int64_t*>(data)[index * stride]
                : static_cast<const int32_t*>(data)[index * stride];
  }
};

// Of `count` runs, which go from starts[i] to starts[i + 1], the first that ends past `place`; or
// else `count`.
template <typename Starts>
ATTENTILE_HOST_DEVICE int first_run_past(const Starts& starts, int count, int64_t place) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (starts[middle + 1] > place) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The queries of all sequences, or their keys.
struct Side {
  Offsets offsets;
  int tokens = 0;
  int longest = 0;

  ATTENTILE_HOST_DEVICE bool holds(int sequence) const {
    const int64_t begin = offsets[sequence];
    const int64_t end = offsets[sequence + 1];
    return 0 <= begin && begin <= end && end <= tokens && end - begin <= longest;
  }

  // The rest is for sequences that it holds.
  ATTENTILE_HOST_DEVICE Range<int> tokens_of(Range<int> sequences) const {
    if (sequences.empty()) return {};
    return {static_cast<int>(offsets[sequences.begin]), static_cast<int>(offsets[sequences.end])};
  }

  // Which of the first `count` sequences has a token; `count` if none has.
  ATTENTILE_HOST_DEVICE int owner_of(int64_t token, int count) const {
    const int first = first_run_past(offsets, count, token);
    return first < count && offsets[first] <= token ? first : count;
  }
};

struct Sequence {
  Range<int> queries;
  Range<int> keys;
  int64_t position = 0;  // of the first query among the sequence's keys
};

// Only the sequences before the first that is not good are run, since later ones may overlap them.
struct Sequences {
  int count = 0;
  Side queries;
  Side keys;
  bool aligns_ends = false;
  int64_t position = 0;
  Strided<const int32_t> positions;  // each sequence's own, if present

  // False for a call that is not packed.
  ATTENTILE_HOST_DEVICE bool present() const { return queries.offsets.data != nullptr; }

  ATTENTILE_HOST_DEVICE bool is_good(int index) const {
    return queries.holds(index) && keys.holds(index);
  }

  // For a good one.
  ATTENTILE_HOST_DEVICE Sequence at(int index) const {
    Sequence sequence{queries.tokens_of({index, index + 1}), keys.tokens_of({index, index + 1}),
                      position};
    if (aligns_ends) sequence.position = sequence.keys.size() - sequence.queries.size();
    if (positions.present()) sequence.position = positions.at(index, 0, 0);
    return sequence;
  }
};

}  // namespace attentile::varlen
