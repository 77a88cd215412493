// The kinds of step that linear attention is made of, on every device.
#pragma once

#include <cstdint>

#include "base/feature_map.hpp"
#include "linear/head_view.hpp"
#include "linear/packing.hpp"

namespace attentile {

// Segments start, and traces are taken, at multiples of this many tokens.
inline constexpr int kChunkTokens = 64;

// A compact trace has one state for each span of this many chunks.
inline constexpr int kSpanChunks = 2;

// Rows are tokens.
struct MappedView {
  HeadView view;
  FeatureMap map = FeatureMap::none;
};

// Either may be absent, and is then read as zeros and never written.
struct StateView {
  HeadView matrix;  // rows and columns are the features of k and of v
  HeadView sum;     // rows are the features of k

  ATTENTILE_HOST_DEVICE bool present() const { return matrix.present() || sum.present(); }
};

// Which tensor a sweep produces. That settles what its operands x, y and u stand for:
//
//            x         y         u         time
//   out      q         k         v         forward
//   grad_q   grad_out  v         k         forward
//   grad_k   v         grad_out  q         backward
//   grad_v   k         q         grad_out  backward
enum class SweepKind : int32_t { out, grad_q, grad_k, grad_v };

// result_i = the sum of decay(i, j) (x_i . y_j) u_j over the tokens j that time has reached by i.
// The state is the decayed sum of y_j u_j^T.
//
// The normaliser acts as one more feature of v, which is 1, and of grad_out, which is `extras`.
// Its part of the state is the state's `sum`.
struct Sweep {
  SweepKind kind = SweepKind::out;
  BatchShape batch;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t tokens = 0;     // how many it runs over; those past an operand's end are zeros
  int64_t x_columns = 0;  // and y's
  int64_t u_columns = 0;  // and the result's

  // A causal sweep does both. Otherwise every token sees only the state at the start.
  bool emits = false;    // produces the result from x
  bool absorbs = false;  // adds y and u to the state
  bool tracks_sum = false;

  // Work is cut three ways. Each slice of x gives a part of the result, and parts are summed.
  int64_t x_slices = 1;
  int64_t u_slices = 1;
  int64_t segments = 1;
  int64_t segment_tokens = 0;

  // In a packed call, a list says where the segments lie, and after them the traces' parts.
  bool packed = false;
  const TokenRun* runs = nullptr;
  int64_t packed_parts = 0;

  MappedView x;
  MappedView y;
  MappedView u;
  MappedView gate;  // the result is multiplied by the slope of the map here
  HeadView result;

  HeadView log_decay;
  HeadView key_lengths;
  HeadView factors;  // what multiplies each row of grad_out; where absent, `scale` does
  HeadView extras;
  double scale = 1;

  // With one slice of x the result is divided by its denominators; with more, those are parts too.
  bool normalizes = false;
  double eps = 0;
  HeadView denominators;

  StateView start;         // a part for each segment
  StateView end;           // likewise
  StateView trace;         // a part for each chunk: the state that time enters it with
  HeadView segment_decay;  // float64, written: the lasting_share() of each segment

  // The trace has a part for each span instead, and its matrix is as gpu/compact_trace.cuh says.
  bool compact_trace = false;

  ATTENTILE_HOST_DEVICE bool reversed() const { return kind >= SweepKind::grad_k; }

  // Whether u has the features of k, and x those of v. Otherwise it is the other way round.
  ATTENTILE_HOST_DEVICE bool u_is_key_sized() const {
    return kind == SweepKind::grad_q || kind == SweepKind::grad_k;
  }

  // Whether the state that time enters the chunk with goes into the trace, and into which part.
  ATTENTILE_HOST_DEVICE bool traces(int64_t chunk, bool enters_segment) const {
    if (!compact_trace) return true;
    if (!reversed()) return chunk % kSpanChunks == 0;
    if ((chunk + 1) % kSpanChunks == 0) return true;
    return packed ? enters_segment : (chunk + 1) * kChunkTokens >= tokens;
  }
  ATTENTILE_HOST_DEVICE int64_t trace_part(int64_t chunk) const {
    return compact_trace ? chunk / kSpanChunks : chunk;
  }
  ATTENTILE_HOST_DEVICE int64_t trace_parts() const {
    return packed ? packed_parts : ceil_div<int64_t>(keys, trace_part_tokens());
  }
  ATTENTILE_HOST_DEVICE int trace_part_tokens() const {
    return (compact_trace ? kSpanChunks : 1) * kChunkTokens;
  }

  ATTENTILE_HOST_DEVICE int64_t tasks() const {
    return batch.count() * segments * heads * x_slices * u_slices;
  }
};

// Turns the sums over each segment alone into the states that the segments start with, in place.
struct SegmentScan {
  BatchShape batch;
  int64_t heads = 0;
  int64_t key_features = 0;
  int64_t value_features = 0;
  int64_t segments = 0;
  bool reversed = false;
  bool tracks_sum = false;
  bool total_only = false;  // writes just the final state, as the first part

  // For a packed call, whose sequences are the batch here. Each has some of the segments, and with
  // `total_only` all of those get its final state.
  const int* first_segments = nullptr;

  HeadView states;  // each part is a dense matrix, and then its sum
  HeadView segment_decay;
  StateView initial;
  StateView final;

  ATTENTILE_HOST_DEVICE int64_t elements() const {
    return key_features * (value_features + (tracks_sum ? 1 : 0));
  }
};

// Sums partial results of the wide type into a caller's tensor, in a fixed order.
struct PartSum {
  BatchShape kept;    // the batch axes that the target has; size 1 on the others
  BatchShape summed;  // the other way round
  int64_t heads = 0;  // the target's
  int64_t group = 1;  // how many heads of `parts` go into each
  int64_t count = 1;  // how many parts each of those has
  int64_t rows = 0;
  int64_t columns = 0;
  HeadView parts;
  HeadView target;

  // If present, each row is divided by eps plus the sum of these.
  HeadView denominator_parts;
  HeadView denominators;
  double eps = 0;

  // Calls visit(offset) for each part of `view` that goes into one head of the target.
  template <typename Visit>
  ATTENTILE_HOST_DEVICE void for_each_part(const HeadView& view, const HeadId& head_id,
                                           const Visit& visit) const {
    const int64_t first = view.offset({kept, head_id.item, head_id.head * group});
    for (int64_t item = 0; item < summed.count(); ++item) {
      const int64_t base = first + view.offset({summed, item, 0});
      for (int64_t head = 0; head < group; ++head) {
        for (int64_t part = 0; part < count; ++part) {
          visit(base + head * view.layout.head + part * view.part);
        }
      }
    }
  }
};

// Takes the normaliser's division out of the backward pass: factors = scale / denominators, and
// extras = -(grad_out . out).
struct RowFactors {
  BatchShape batch;
  int64_t heads = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  double scale = 1;
  HeadView out;
  HeadView grad_out;
  HeadView denominators;
  HeadView factors;
  HeadView extras;
};

// The gradient of log_decay at t is the sum of what each key before t gives each query from t on.
// It is summed just so, chunk by chunk. The usual shortcut, a running sum of q . grad_q - k .
// grad_k, cancels, and its error grows with the length.
struct DecayGradient {
  Sweep sweep;          // of grad_q, after it left its trace
  StateView later;      // the trace of grad_k's sweep
  HeadView result;      // of the wide type
  bool totals = false;  // one row for each task, instead of each token

  // A task takes the tokens of one part of the traces. With compact traces it also takes just one
  // slice of x, and each slice gives a part of the result.
  ATTENTILE_HOST_DEVICE int64_t stretches() const { return sweep.trace_parts(); }
  ATTENTILE_HOST_DEVICE int64_t slices() const { return sweep.compact_trace ? sweep.x_slices : 1; }
  ATTENTILE_HOST_DEVICE int64_t tasks() const {
    return sweep.batch.count() * sweep.heads * stretches() * slices();
  }
};

// What a row is multiplied by to divide it. A row that sees nothing stays zero, even with no eps.
// A denominator that has overflowed gives NaN, since zeros would pass for a result.
template <typename Real>
ATTENTILE_HOST_DEVICE Real quotient_or_zero(Real numerator, Real denominator) {
  return denominator == 0 ? Real{0} : numerator / denominator + 0 * denominator;
}

// The share of a state that outlasts some tokens, from the product of their decays. Only a reset
// makes it 0: a NaN that has merely faded is still visible.
ATTENTILE_HOST_DEVICE double lasting_share(double product, bool resets) {
  return resets ? 0 : larger(product, 0x1p-1022);
}

// A reset leaves nothing of a state, whatever that holds.
ATTENTILE_HOST_DEVICE double faded(double state, double share) {
  return share == 0 ? 0 : state * share;
}

}  // namespace attentile
