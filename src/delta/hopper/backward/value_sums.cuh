// What the last kernel's parts share: its shared memory, and the sums over the value features.
#pragma once

#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "delta/hopper/backward/panels.cuh"

namespace attentile::cuda::delta_kernels::backward {

// Each of two warpgroups takes one panel of the key features. They also share out the tokens that
// read the state: the first takes the queries, and the second the keys.
inline constexpr int kGradientGroups = 2;
inline constexpr int kGradientWarps = kGradientGroups * kGroupWarps;

// 64 value features of one chunk and value head. All but the first panel are a slice of a record.
struct Slice {
  Panel grad_out;
  Panel errors;                      // E
  Panel grad_errors;                 // Z
  Panel states[2 * kMostKeyPanels];  // the transposed state, and right behind it its gradient
};

inline constexpr int kLogColumns = kMostKeyPanels * kPanelColumns;

// Where a log decay lies in their tile. The four tokens that a warp reads at once go to different
// banks.
template <typename Number>
ATTENTILE_DEVICE int log_index(int token, int feature) {
  return token * kLogColumns + (feature ^ (token & 6) * Vector<Number>::kWidth);
}

struct GradientShared {
  Slice slices[2];
  // By slot, q and k. With a decay for each feature, the second slot has the log decays instead.
  KeyTile inputs[2][2];
  // The gradients of the queries' and the keys' scores, each as two pieces. After a group's last
  // head, the gradients of q and k.
  KeyTile scores[2];
  ChunkNumbers numbers[2];

  // Parts of the gradient of a head's decay. A term counts for the tokens that its name says.
  float up_to[kGradientGroups][kChunkTokens];
  float after[kGradientGroups][kChunkTokens];
  float warp_terms[kGradientWarps][kChunkTokens];
  float everywhere[kGradientWarps];
  float diagonal[kChunkTokens];  // of the queries' scores' gradient, with a decay for each feature

  Ring<2> slice_ring;
  Ring<2> input_ring;
  Ring<2> number_ring;

  template <typename Number>
  ATTENTILE_DEVICE Number* logs() {
    return reinterpret_cast<Number*>(inputs[1]);
  }

  ATTENTILE_DEVICE void init() {
    constexpr int kReaders = kGradientWarps + kGroupWarps - kLoaderWarps;
    slice_ring.init(kLoaderThreads + 1, kReaders);
    input_ring.init(kLoaderThreads, kGradientWarps);
    number_ring.init(1, kReaders);
  }
};

ATTENTILE_DEVICE void meet_other_group() {
  fence_shared_writes();
  named_barrier_sync(1, kGradientGroups * kGroupThreads);
}

// One value head of one chunk, as a warpgroup sees it.
struct HeadWork {
  const Round& round;
  GradientShared& shared;
  const ChunkNumbers& numbers;
  const KeyTile (&inputs)[2];
  int group;

  ATTENTILE_DEVICE bool has_two_panels() const { return round.layout.key_panels == 2; }
  ATTENTILE_DEVICE int panel() const { return has_two_panels() ? group : 0; }
  // Whether the group makes its panel of the gradient of q, if x is 0, or else of k. With a head's
  // decay the groups share out a lone panel by these.
  ATTENTILE_DEVICE bool makes(int x) const {
    return has_two_panels() || group == (round.layout.feature_decay ? 0 : x);
  }
  ATTENTILE_DEVICE uint32_t input_panel(int x) const {
    return inputs[x].address() + panel() * kPanelBytes;
  }
  ATTENTILE_DEVICE uint32_t scores(int x, int piece) const {
    return shared.scores[x].address() + piece * kPanelBytes;
  }

  // What the gradient of a score is multiplied by, for the token that reads.
  ATTENTILE_DEVICE float reader(int token) const {
    return group == 0 ? round.call.scale * numbers.norms[0][token] : -numbers.writer[token];
  }

  ATTENTILE_DEVICE RowSpan rows() const { return round.value_rows(numbers.chunk, numbers.head); }
  ATTENTILE_DEVICE bool ends_group() const {
    return warp_uniform(numbers.member) == round.call.group - 1;
  }
  ATTENTILE_DEVICE void raise_flag() const {
    round.raise_flag(numbers.chunk.sequence, numbers.head);
  }

  ATTENTILE_DEVICE void write_gate(const Numbers& gradient, int token, float value) const {
    const RowSpan rows = this->rows();
    if (!gradient.present() || token >= rows.count) return;
    write_number(gradient, gradient.offset(rows.item, rows.head, rows.first + token), value);
    if (!isfinite(value)) raise_flag();
  }
};

// The first three are tokens by key features, or with kTransposed the other way round.
template <typename Element, bool kTransposed>
struct ValueSums {
  Accumulator<64> of_queries;  // dO S^T
  Accumulator<64> of_readers;  // Z S^T
  Accumulator<64> of_writers;  // E dS^T
  Accumulator<64> scores;      // dO E^T in the first group, and Z E^T in the second
  // This thread's part of the sum of S dS, for the key features of its rows.
  float carried[kThreadRows] = {};

  ATTENTILE_DEVICE ValueSums() {
    of_queries.clear();
    of_readers.clear();
    of_writers.clear();
    scores.clear();
  }

  // The slices differ only in a split chunk, where each is one of the pieces.
  ATTENTILE_DEVICE void start(const HeadWork& work, const Slice& left, const Slice& right) {
    const int state = work.panel();
    const int gradient = work.round.layout.key_panels + state;
    const Panel& readers = work.group == 0 ? left.grad_out : left.grad_errors;
    start_product<Element>(scores, Into::add, readers.over_columns(), right.errors.over_columns());
    if (work.makes(0)) start_with_state(of_queries, left.grad_out, right.states[state]);
    // Starting a product stalls a warp until the earlier ones are nearly done.
    if (work.makes(0) && (kTransposed || work.round.call.grad_log_decay.present())) {
      add_carried(left.states[state], right.states[gradient]);
    }
    if (work.makes(1)) {
      start_with_state(of_readers, left.grad_errors, right.states[state]);
      start_with_state(of_writers, left.errors, right.states[gradient]);
    }
  }

  ATTENTILE_DEVICE void finish() {
    scores.finish();
    of_queries.pin_all();
    of_readers.pin_all();
    of_writers.pin_all();
  }

  // The diagonal of Z E^T is beta's gradient.
  ATTENTILE_DEVICE void use_diagonal(const HeadWork& work) {
    const Diagonal diagonal;
    float entries[kThreadRows] = {};
    scores.for_each([&](float value, int r, int column) {
      if (column / 8 % 2 == r && column == diagonal.column(r)) entries[r] = value;
    });
    if (lane_index() % 4 != lane_index() / 8) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int token = thread_row(r);
      if (work.group == 1) {
        work.write_gate(work.round.call.grad_beta, token, entries[r]);
      } else if (kTransposed) {
        work.shared.diagonal[token] = entries[r] * work.reader(token) * work.numbers.writer[token];
      }
    }
  }

 private:
  ATTENTILE_DEVICE void add_carried(const Panel& state, const Panel& gradient) {
    const TransposedAddresses states(state.address());
    const TransposedAddresses gradients(gradient.address());
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t a[4];
      uint32_t b[4];
      load_transposed_matrices(a, states[step]);
      load_transposed_matrices(b, gradients[step]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 x = unpack_pair<Element>(a[i]);
        const float2 y = unpack_pair<Element>(b[i]);
        carried[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, carried[i % 2]));
      }
    }
  }

  static ATTENTILE_DEVICE void start_with_state(Accumulator<64>& sums, const Panel& tokens,
                                                const Panel& state) {
    if constexpr (kTransposed) {
      start_product<Element>(sums, Into::add, state.over_rows(), tokens.over_columns());
    } else {
      start_product<Element>(sums, Into::add, tokens.over_columns(), state.over_rows());
    }
  }
};

// For each of a thread's kCount columns out of every eight, the sum over the warp's rows. Each
// exchange halves the columns that a lane is left with, until it has columns 2 lane and 2 lane + 1.
template <int kCount>
ATTENTILE_DEVICE float2 column_totals(const float (&sums)[kCount]) {
  if constexpr (kCount == 2) {
    return {sums[0], sums[1]};
  } else {
    const bool keeps_upper = (lane_index() & kCount) != 0;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float lower = sums[i];
      const float upper = sums[kCount / 2 + i];
      kept[i] = (keeps_upper ? upper : lower) +
                __shfl_xor_sync(kWholeWarp, keeps_upper ? lower : upper, kCount);
    }
    return column_totals(kept);
  }
}

}  // namespace attentile::cuda::delta_kernels::backward
