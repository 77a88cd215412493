// What a GPU adds to the steps of a packed call, whose lengths the host does not know.
//
// Its sweeps see one long sequence, in segments that never reach across the end of a packed one.
// Segments are numbered without a table (first_run in portable/packing.cu), so some are empty.
#pragma once

#include <cstdint>

#include "base/strided.hpp"
#include "delta/sequences.hpp"

namespace attentile {

// Tokens of one sequence.
struct TokenRun {
  int begin = 0;
  int end = 0;
  int64_t first_chunk = 0;  // its number in the traces
};

// The first step lists the segments, and the stretches that have one part of a trace each.
struct PackedLayout {
  // Longer than any sequence, so that segment n is sequence n.
  static constexpr int kWholeSequence = 3 << 29;

  delta::Sequences sequences;
  int segment_tokens = kWholeSequence;  // a multiple of the next
  int stretch_tokens = 0;
  int64_t segments = 0;
  int64_t stretches = 0;
  TokenRun* runs = nullptr;       // the segments, and then the stretches
  int* first_segments = nullptr;  // of each sequence, and one more
};

// The last step writes zeros for the tokens outside every sequence, and NaN for bad offsets.
struct PackedLeftovers {
  struct Result {
    Numbers tensor;
    int heads = 0;
    int columns = 0;
    int state_rows = -1;  // unless its rows are tokens
  };

  delta::Sequences sequences;
  int count = 0;
  Result results[6];
};

}  // namespace attentile
