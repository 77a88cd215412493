// The share of a sweep that one GPU block or one CPU worker takes.
#pragma once

#include <cstdint>

#include "linear/sweep.hpp"

namespace attentile {

// How many keys of a head count.
struct KeyCount {
  int64_t keys;
  bool spoiled = false;  // its length is out of range

  ATTENTILE_HOST_DEVICE KeyCount(const Sweep& sweep, const HeadId& head_id) : keys(sweep.keys) {
    if (!sweep.key_lengths.present()) return;
    const int64_t length = sweep.key_lengths.integer(head_id);
    spoiled = length < 0 || length > keys;
    if (!spoiled) keys = length;
  }
};

struct SweepTask {
  // Slices of one head are neighbours, so they run together and share what they read in the cache.
  uint32_t u_slice;
  uint32_t x_slice;
  uint32_t head;
  uint32_t segment;
  HeadId head_id;
  KeyCount visible;
  int64_t begin;
  int64_t end;
  int64_t x_end;  // the first token that x lacks
  int64_t y_end;  // likewise for y and u

  ATTENTILE_HOST_DEVICE SweepTask(const Sweep& sweep, uint32_t index)
      : u_slice(next_digit(index, sweep.u_slices)),
        x_slice(next_digit(index, sweep.x_slices)),
        head(next_digit(index, sweep.heads)),
        segment(next_digit(index, sweep.segments)),
        head_id{sweep.batch, index, head},
        visible(sweep, head_id),
        begin(segment * sweep.segment_tokens),
        end(smaller(begin + sweep.segment_tokens, sweep.tokens)),
        x_end(sweep.reversed() ? visible.keys : sweep.queries),
        y_end(sweep.reversed() ? sweep.queries : visible.keys) {}

  // The state's sum has the features of k, so the slices along the other side all hold the same.
  ATTENTILE_HOST_DEVICE bool owns_sum(const Sweep& sweep) const {
    return sweep.tracks_sum && (sweep.u_is_key_sized() ? x_slice : u_slice) == 0;
  }
};

// The tokens of one part of the traces, in a task of the decay's gradient.
struct Stretch {
  int64_t first;
  int64_t queries_end;
  int64_t keys_end;
  int64_t visible_end;  // of the keys that count

  ATTENTILE_HOST_DEVICE Stretch(const Sweep& sweep, const HeadId& head_id, int64_t part)
      : first(part * sweep.trace_part_tokens()),
        queries_end(sweep.queries),
        keys_end(sweep.keys),
        visible_end(KeyCount(sweep, head_id).keys) {
    if (!sweep.packed) return;
    const TokenRun run = sweep.runs[sweep.segments + part];
    first = run.begin;
    queries_end = keys_end = visible_end = run.end;
  }
};

// The part of a state's matrix that a task holds, indexed by its columns of x and of u.
template <typename Real>
struct StateBlock {
  Real* data;  // null if there is none
  int64_t x_stride;
  int64_t u_stride;

  ATTENTILE_HOST_DEVICE StateBlock(const Sweep& sweep, const HeadView& matrix,
                                   const HeadId& head_id, int64_t part, int64_t first_x,
                                   int64_t first_u)
      : data(matrix.find<Real>(head_id, part)),
        x_stride(sweep.u_is_key_sized() ? matrix.layout.column : matrix.layout.row),
        u_stride(sweep.u_is_key_sized() ? matrix.layout.row : matrix.layout.column) {
    if (data != nullptr) data += first_x * x_stride + first_u * u_stride;
  }
};

}  // namespace attentile
