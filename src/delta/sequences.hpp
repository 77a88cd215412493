// Where each sequence of a call has its tokens and its state, for the host and the device.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"
#include "base/key_range.hpp"
#include "delta/problem.hpp"

namespace attentile::delta {

// A list of the caller's, which may hold anything.
struct Integers {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  Integers() = default;
  ATTENTILE_HOST_DEVICE Integers(const Layout& layout, const void* first)
      : data(layout.present() ? first : nullptr),
        stride(layout.batch[0]),
        wide(layout.type == ElementType::int64) {}

  ATTENTILE_HOST_DEVICE bool present() const { return data != nullptr; }
  ATTENTILE_HOST_DEVICE int64_t operator[](int64_t index) const {
    const int64_t at = index * stride;
    if (wide) return static_cast<const int64_t*>(data)[at];
    return static_cast<const int32_t*>(data)[at];
  }
};

enum class Fate : uint8_t {
  run,      // even if it has no token: the final state is then the initial one
  skipped,  // its index is -1: its rows are zeros, and no state is touched
  spoiled   // its index is out of range: its rows are NaN, and no state is touched
};

// Both `item` and `state` are what Layout::batch_offset takes, with the problem's batch.
struct Sequence {
  int item = 0;  // for the tensors that have tokens
  Range<int> tokens;
  int64_t state = 0;  // for the states and their gradients
  Fate fate = Fate::run;
};

// Packed tokens that lie outside every sequence get zeros, in the result and in the gradients.
//
// Only the sequences before the first that is not good are run, since later ones may overlap them.
// All tokens after those get NaN, and so do the other sequences' final states and gradients of
// states. A pool of states keeps what it held for them.
struct Sequences {
  int count = 0;
  int tokens = 0;
  int64_t slots = 0;
  Integers offsets;
  Integers indices;

  Sequences() = default;
  ATTENTILE_HOST_DEVICE Sequences(const DeltaProblem& problem, const DeltaData& data)
      : count(static_cast<int>(problem.sequences)),
        tokens(static_cast<int>(problem.tokens)),
        slots(problem.slots),
        offsets(problem.layouts.cu_seqlens, data.cu_seqlens),
        indices(problem.layouts.state_indices, data.state_indices) {}

  ATTENTILE_HOST_DEVICE bool packed() const { return offsets.present(); }

  // Whether its own two offsets are in order and within the tokens.
  ATTENTILE_HOST_DEVICE bool is_good(int index) const {
    if (!packed()) return true;
    const int64_t begin = offsets[index];
    const int64_t end = offsets[index + 1];
    return 0 <= begin && begin <= end && end <= tokens;
  }

  // For a good one.
  ATTENTILE_HOST_DEVICE Sequence at(int index) const {
    Sequence sequence{index, {0, tokens}, index, Fate::run};
    if (packed()) {
      sequence.item = 0;
      sequence.tokens = {static_cast<int>(offsets[index]), static_cast<int>(offsets[index + 1])};
    }
    if (indices.present()) {
      sequence.state = indices[index];
      if (sequence.state < 0 || sequence.state >= slots) {
        sequence.fate = sequence.state == -1 ? Fate::skipped : Fate::spoiled;
      }
    }
    return sequence;
  }

  // The packed tokens of the first `good` sequences, which must all be good.
  ATTENTILE_HOST_DEVICE Range<int> covered(int good) const {
    if (good == 0) return {};
    return {static_cast<int>(offsets[0]), static_cast<int>(offsets[good])};
  }
};

}  // namespace attentile::delta
