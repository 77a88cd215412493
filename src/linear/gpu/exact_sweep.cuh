// A block's task once more, token by token, for when its tensor cores gave something that is not
// finite. They multiply what a token cannot see by zero, and split an infinity into pieces, and
// both give NaN. This route touches only what is visible, and a reset truly clears its state.
//
// It sums in float64, since float32 would lose accuracy when tokens are added one at a time.
#pragma once

#include <climits>
#include <cstdint>

#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "linear/gpu/compact_trace.cuh"
#include "linear/gpu/sweep_block.cuh"
#include "linear/sweep_task.hpp"

namespace attentile::cuda::linear_kernels {

// Run by the state group. A thread holds half of one of the state's columns, and one element of
// the state's sum.
template <typename Element, typename Block>
class ExactSweep {
  static constexpr int kStep = 16;  // tokens that are loaded together
  static constexpr int kFeatures = Block::kPanels * kSide;
  static constexpr int kHeld = kFeatures / 2;

 public:
  // Tokens are in the order in which time reaches them.
  struct Shared {
    double x[kStep][kFeatures];
    double y[kStep][kFeatures];
    double results[kStep][2][kSide];    // from each half of the features
    double totals[kStep][kGroupWarps];  // of the denominators
    double fades[kStep + 1];            // before each token, and after the last
    float u[kStep][kSide];
    float factors[kStep];
    float x_extras[kStep];
    float y_extras[kStep];
    int least[kGroupWarps];
  };

  // The task is worked out anew, so that the fast route keeps no register for this one.
  ATTENTILE_DEVICE explicit ExactSweep(const Sweep& sweep)
      : sweep_(sweep),
        block_(sweep, unhoisted(static_cast<int>(blockIdx.x))),
        shared_(dynamic_shared_memory<Shared>()),
        thread_(fresh_thread_index() % kGroupThreads),
        steps_(ceil_div(static_cast<int>(block_.end - block_.begin), kStep)) {}

  ATTENTILE_DEVICE void run() {
    if (block_.visible.spoiled) return;
    if (sweep_.emits && sweep_.reversed()) clear_unused_keys();
#pragma unroll
    for (double& value : state_) value = 0;
    const auto read = [](double& value, const float* stored) { value = *stored; };
    for_each_element(sweep_.start.matrix, block_.segment, read);
    if (has_sum()) visit_sum(sweep_.start.sum, block_.segment, read);
#pragma unroll 1
    for (int n = 0;; ++n) {
      // The fast route has left NaN wherever such a state reaches, and rightly.
      if (is_all_nan()) n = step_with_reset(n);
      const bool ended = n >= steps_;
      const int64_t first = first_token(n);
      const auto row = static_cast<int>(first - block_.begin);
      const int entry = sweep_.reversed() ? row + kStep : row;
      const int64_t chunk = block_.chunk_at(row);
      const bool enters = n == 0 || entry % kChunkTokens == 0;
      if (ended || (block_.decays() && enters && sweep_.traces(chunk, n == 0))) {
        write_state(ended ? sweep_.end : sweep_.trace,
                    ended ? block_.segment : sweep_.trace_part(chunk));
      }
      if (ended) return;
      load_step(first);
      state_group_sync();
      take_step();
      state_group_sync();
      if (sweep_.emits) mend_results(first);
    }
  }

 private:
  ATTENTILE_DEVICE int column() const { return thread_ % kSide; }
  ATTENTILE_DEVICE int first_held() const { return thread_ / kSide * kHeld; }
  ATTENTILE_DEVICE int features() const {
    return static_cast<int>(sweep_.x_columns) - block_.first_x;
  }
  ATTENTILE_DEVICE bool has_column() const { return block_.first_u + column() < sweep_.u_columns; }

  ATTENTILE_DEVICE bool has_sum() const {
    if (block_.has_extra()) return thread_ < kSide && has_column();
    return block_.holds_key_sum() && thread_ < min(features(), kFeatures);
  }

  ATTENTILE_DEVICE int64_t first_token(int step) const {
    return block_.begin + (sweep_.reversed() ? steps_ - 1 - step : step) * kStep;
  }
  ATTENTILE_DEVICE int64_t token_at(int64_t first, int place) const {
    return first + (sweep_.reversed() ? kStep - 1 - place : place);
  }

  // Calls visit(held, address) for each of this thread's elements that the view has.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_element(const HeadView& matrix, int64_t part, Visit visit) {
    const StateBlock<float> stored(sweep_, matrix, block_.head_id, part,
                                   block_.first_x + first_held(), block_.first_u + column());
    const int count = stored.data != nullptr && has_column() ? features() - first_held() : 0;
    float* address = stored.data;
#pragma unroll
    for (int i = 0; i < kHeld; ++i, address += stored.x_stride) {
      if (i < count) visit(state_[i], address);
    }
  }

  // Likewise for its element of the sum.
  template <typename Visit>
  ATTENTILE_DEVICE void visit_sum(const HeadView& view, int64_t part, Visit visit) {
    float* const sum = view.find<float>(block_.head_id, part);
    const int index = thread_ + (block_.has_extra() ? block_.first_u : block_.first_x);
    if (sum != nullptr) visit(sum_, sum + index * view.layout.row);
  }

  ATTENTILE_DEVICE void write_state(const StateView& view, int64_t part) {
    const auto write = [](double value, float* stored) { *stored = static_cast<float>(value); };
    // Every block that holds the sum reads it, and one of them writes it.
    if (has_sum() && block_.owns_sum(sweep_)) visit_sum(view.sum, part, write);
    constexpr bool kMayBeCompact = Block::kGeneral && std::is_same_v<Element, BFloat16>;
    if (kMayBeCompact && sweep_.compact_trace && &view == &sweep_.trace) return write_compact(part);
    for_each_element(view.matrix, part, write);
  }

  // The fast route may have left NaN outside the state too.
  ATTENTILE_DEVICE void write_compact(int64_t span) const {
    const CompactState<Block::kPanels> stored(sweep_, block_);
    if (!stored.present()) return;
    const int count = has_column() ? features() - first_held() : 0;
    const auto held = [&](int i) { return i < count ? static_cast<float>(state_[i]) : 0.0F; };
    uint32_t* const first = stored.words(span) + stored.word_offset(column(), first_held());
#pragma unroll
    for (int i = 0; i < kHeld; i += 2) {
      first[stored.word_offset(0, i)] = pack_pair<BFloat16>(held(i), held(i + 1));
    }
  }

  ATTENTILE_DEVICE int group_minimum(int value) const {
    value = __reduce_min_sync(kWholeWarp, value);
    if (thread_ % kWarpThreads == 0) shared_.least[thread_ / kWarpThreads] = value;
    state_group_sync();
    for (const int other : shared_.least) value = min(value, other);
    state_group_sync();
    return value;
  }

  ATTENTILE_DEVICE bool is_all_nan() const {
    bool all = !has_sum() || sum_ != sum_;
    const int count = has_column() ? features() - first_held() : 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) all &= i >= count || state_[i] != state_[i];
    // Without columns or features there is no state that could have made the results NaN.
    return group_minimum(all && sweep_.x_columns > 0 && sweep_.u_columns > 0) != 0;
  }

  ATTENTILE_DEVICE float log_decay(int64_t token) const {
    if (!block_.decays() || token >= smaller(block_.visible.keys, block_.end)) return 0;
    const HeadView& view = sweep_.log_decay;
    return read_number({.data = view.data, .strides = {}, .type = view.layout.type},
                       view.offset(block_.head_id) + token * view.layout.row);
  }

  // The first from step n on, or else the end.
  ATTENTILE_DEVICE int step_with_reset(int n) const {
#pragma unroll 1
    for (; block_.decays() && n < steps_; n += kGroupThreads / kStep) {
      const int step = n + thread_ / kStep;
      const bool resets =
          step < steps_ && log_decay(first_token(step) + thread_ % kStep) == -kInfinity;
      if (const int found = group_minimum(resets ? step : INT_MAX); found < steps_) return found;
    }
    return steps_;
  }

  template <typename Real, int kColumns>
  ATTENTILE_DEVICE void load_rows(Real (&rows)[kStep][kColumns], const MappedView& operand,
                                  int64_t first, int64_t end, int first_column,
                                  int64_t columns) const {
    const int own = thread_ % kColumns;
    const Element* source =
        operand.view.template find<const Element>(block_.head_id) + first_column + own;
    end = first_column + own < columns ? smaller(end, block_.end) : 0;
    // The map has a loop of its own, so that no branch comes between the loads.
    constexpr int kApart = kGroupThreads / kColumns;
    const int64_t stride = (sweep_.reversed() ? -kApart : kApart) * operand.view.layout.row;
    const int places = static_cast<int>(clamped<int64_t>(end - first, 0, kStep));
    const auto exists = [&](int place) { return token_at(0, place) < places; };
    source += token_at(first, thread_ / kColumns) * operand.view.layout.row;
    Element loaded[kStep / kApart];
#pragma unroll
    for (int i = 0; i < kStep / kApart; ++i, source += stride) {
      loaded[i] = exists(thread_ / kColumns + i * kApart) ? *source : Element{};
    }
#pragma unroll
    for (int i = 0; i < kStep / kApart; ++i) {
      rows[thread_ / kColumns + i * kApart][own] = static_cast<float>(loaded[i]);
    }
    if (operand.map == FeatureMap::none) return;
#pragma unroll 1
    for (int place = thread_ / kColumns; place < kStep; place += kApart) {
      if (exists(place))
        rows[place][own] = mapped(operand.map, static_cast<float>(rows[place][own]));
    }
  }

  ATTENTILE_DEVICE void load_step(int64_t first) const {
    const int64_t y_end = sweep_.absorbs ? block_.y_end : 0;
#pragma unroll 1
    for (int of_y = sweep_.emits ? 0 : 1; of_y < 2; ++of_y) {
      load_rows(of_y ? shared_.y : shared_.x, of_y ? sweep_.y : sweep_.x, first,
                of_y ? y_end : block_.x_end, block_.first_x, sweep_.x_columns);
    }
    load_rows(shared_.u, sweep_.u, first, y_end, block_.first_u, sweep_.u_columns);
    if (thread_ >= kStep) return;
    const bool reversed = sweep_.reversed();
    const int64_t token = token_at(first, thread_);
    float factor = static_cast<float>(sweep_.scale);
    float of_query = 0;
    if (Block::kGeneral && sweep_.factors.present() &&
        token < smaller(sweep_.queries, block_.end)) {
      const int64_t at = sweep_.factors.offset(block_.head_id) + token;
      factor = reinterpret_cast<const float*>(sweep_.factors.data)[at];
      of_query = reinterpret_cast<const float*>(sweep_.extras.data)[at];
    }
    const float of_key = token < block_.weights_end() ? 1 : 0;
    shared_.factors[thread_] = factor;
    shared_.x_extras[thread_] = reversed ? of_key : of_query;
    shared_.y_extras[thread_] = reversed ? of_query : of_key;
    if (!block_.decays()) return;
    // A token's decay lies between it and the token before.
    const float exponent = log_decay(token);
    shared_.fades[thread_ + (reversed ? 1 : 0)] =
        lasting_share(exponent > 0 ? NAN : exp(double{exponent}), exponent == -kInfinity);
    if (thread_ == 0) shared_.fades[reversed ? 0 : kStep] = 1;
  }

  ATTENTILE_DEVICE void take_step() {
    const int held = features() - first_held();
#pragma unroll 1
    for (int place = 0;; ++place) {
      if (block_.decays()) fade(shared_.fades[place]);
      if (place == kStep) return;
      if (sweep_.absorbs) absorb(place);
      if (!sweep_.emits) continue;
      double sums[4] = {block_.has_extra() && has_sum() ? sum_ * shared_.x_extras[place] : 0};
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i < held) sums[i % 4] = fma(shared_.x[place][first_held() + i], state_[i], sums[i % 4]);
      }
      shared_.results[place][thread_ / kSide][column()] = sums[0] + sums[1] + sums[2] + sums[3];
      if (!block_.normalizes()) continue;
      double total = has_sum() ? shared_.x[place][thread_] * sum_ : 0;
#pragma unroll 1
      for (int distance = 1; distance < kWarpThreads; distance *= 2) {
        total += __shfl_xor_sync(kWholeWarp, total, distance);
      }
      if (thread_ % kWarpThreads == 0) shared_.totals[place][thread_ / kWarpThreads] = total;
    }
  }

  ATTENTILE_DEVICE void fade(double share) {
#pragma unroll
    for (double& value : state_) value = faded(value, share);
    sum_ = faded(sum_, share);
  }

  ATTENTILE_DEVICE void absorb(int place) {
    const double factor = sweep_.reversed() ? shared_.factors[place] : 1;
    const double u = shared_.u[place][column()] * factor;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      state_[i] = fma(shared_.y[place][first_held() + i], u, state_[i]);
    }
    if (!has_sum()) return;
    sum_ += block_.has_extra() ? u * shared_.y_extras[place] : shared_.y[place][thread_];
  }

  ATTENTILE_DEVICE Numbers results() const {
    return {.data = sweep_.result.data, .strides = {}, .type = sweep_.result.layout.type};
  }
  ATTENTILE_DEVICE int64_t first_result() const {
    return sweep_.result.offset(block_.head_id, block_.x_slice) + block_.first_u + column();
  }

  // Keys past their length have no gradient, whatever the state holds.
  ATTENTILE_DEVICE void clear_unused_keys() const {
    const int64_t first = first_result();
#pragma unroll 1
    for (int64_t token = larger(block_.begin, block_.x_end) + thread_ / kSide;
         has_column() && token < block_.end; token += 2) {
      write_number(results(), first + token * sweep_.result.layout.row, 0);
    }
  }

  // A bit for each place of the step where this thread's result is not finite.
  template <typename Stored>
  ATTENTILE_DEVICE uint32_t doubtful_places(int64_t first, int64_t start, int64_t end) const {
    const Stored* const results = reinterpret_cast<const Stored*>(sweep_.result.data) + start;
    uint32_t places = 0;
    if (!has_column() || first >= end) return places;
#pragma unroll
    for (int i = 0; i < kStep; i += 2) {
      const int place = i + thread_ / kSide;
      const int64_t token = smaller(token_at(first, place), end - 1);
      places |= (is_finite(results[token * sweep_.result.layout.row]) ? 0U : 1U) << place;
    }
    return places;
  }

  // Results that are finite were right, and keep their bits.
  ATTENTILE_DEVICE void mend_results(int64_t first) const {
    const int64_t start = first_result();
    const int64_t end = smaller(block_.x_end, block_.end);
    const bool wide = sweep_.result.layout.type == ElementType::float32;
    const uint32_t doubtful = wide ? doubtful_places<float>(first, start, end)
                                   : doubtful_places<Element>(first, start, end);
#pragma unroll 1
    for (int place = thread_ / kSide; place < kStep; place += 2) {
      const int64_t token = token_at(first, place);
      if (token >= end) continue;
      const double factor = finish_row(place, token);
      if ((doubtful >> place & 1) == 0) continue;
      const double sum = shared_.results[place][0][column()] + shared_.results[place][1][column()];
      float value = static_cast<float>(sum * factor);
      if (const MappedView& gate = sweep_.gate; Block::kGeneral && gate.map != FeatureMap::none) {
        const Element* const inputs = gate.view.template find<const Element>(block_.head_id);
        value = times_slope(gate.map, value,
                            inputs[token * gate.view.layout.row + block_.first_u + column()]);
      }
      write_number(results(), start + token * sweep_.result.layout.row, value);
    }
  }

  // Mends the row's denominator, and returns what its sums are multiplied by.
  ATTENTILE_DEVICE double finish_row(int place, int64_t token) const {
    const float factor = sweep_.reversed() ? 1 : shared_.factors[place];
    if (!block_.normalizes()) return factor;
    double total = 0;
    for (const double part : shared_.totals[place]) total += part;
    const bool whole = sweep_.x_slices == 1;
    const double denominator = total * factor + (whole ? sweep_.eps : 0);
    const HeadView& saved = sweep_.denominators;
    if (saved.present() && block_.first_u + column() == 0) {
      float& stored =
          saved.template find<float>(block_.head_id, block_.x_slice)[token * saved.layout.row];
      if (!is_finite(stored)) stored = static_cast<float>(denominator);
    }
    return whole ? quotient_or_zero<double>(factor, denominator) : factor;
  }

  const Sweep& sweep_;
  Block block_;
  Shared& shared_;
  int thread_;
  int steps_;
  double state_[kHeld];
  double sum_ = 0;
};

// The other groups call this when they have written everything, and so does redo_if_flagged().
template <int kBlockThreads>
ATTENTILE_DEVICE void fast_route_done() {
  named_barrier_sync(5, kBlockThreads);
}

// For the state group. The exact route takes the place of the fast one in shared memory.
template <typename Element, typename Block, int kBlockThreads, typename Shared>
ATTENTILE_DEVICE void redo_if_flagged(const Sweep& sweep, const Shared& shared) {
  using Exact = ExactSweep<Element, Block>;
  static_assert(sizeof(typename Exact::Shared) <= offsetof(Shared, non_finite));
  fast_route_done<kBlockThreads>();
  if (shared.non_finite.raised) Exact(sweep).run();
}

}  // namespace attentile::cuda::linear_kernels
