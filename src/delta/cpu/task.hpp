// One task: a slice of the columns of one head's state, for one sequence. This is what both passes
// do with it: find its tensors, read a chunk of them, and take the state through that chunk.
#pragma once

#include "base/cpu/simd/feature_maps.hpp"
#include "base/cpu/simd/tensor_rows.hpp"
#include "delta/cpu/chunked/form.hpp"
#include "delta/cpu/kernels.hpp"
#include "delta/cpu/recurrence.hpp"
#include "delta/cpu/rows.hpp"
#include "delta/sequences.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

inline constexpr int64_t kChunkTokens = delta::kCpuChunkTokens;

template <typename Real>
class Task {
 public:
  Task(const DeltaCall& call, int64_t index, Real* scratch)
      : plan_(call.plan),
        problem_(plan_.problem),
        layouts_(problem_.layouts),
        data_(call.data),
        scratch_(scratch),
        slice_(index % plan_.slices),
        head_(index / plan_.slices % plan_.heads),
        value_head_(head_ / larger<int64_t>(problem_.queries_per_state, 1)),
        key_head_(value_head_ / group()),
        sequence_(delta::Sequences(problem_, data_)
                      .at(static_cast<int>(index / plan_.slices / plan_.heads))),
        first_column_(slice_ * plan_.slice_columns),
        columns_(smaller(plan_.slice_columns, problem_.value_features - first_column_)),
        width_(columns_ + (plan_.has_sum ? 1 : 0)),
        keys_end_(find_keys_end()),
        scale_of_q_(static_cast<Real>(scales_q() ? problem_.scale : 1)),
        scale_of_out_(static_cast<Real>(scales_q() ? 1 : problem_.scale)),
        chunk_{.tokens = 0,
               .features = problem_.key_features,
               .q = key_rows(plan_.scratch.q),
               .k = key_rows(plan_.scratch.k),
               .decay = key_rows(plan_.scratch.decay),
               .decayed_k = key_rows(plan_.scratch.decayed_k),
               .beta = beta_,
               .zeros = scratch + plan_.scratch.zeros,
               .ones = scratch + plan_.scratch.ones,
               .reset_tokens = 0} {
    const int64_t count = plan_.scratch.ones - plan_.scratch.zeros;
    fill_zeros(scratch + plan_.scratch.zeros, count);
    fill(scratch + plan_.scratch.ones, count, splat(Real{1}));
  }

 protected:
  Rows<Real> key_rows(int64_t offset) const { return {scratch_ + offset, plan_.scratch.key_pitch}; }
  Rows<Real> value_rows(int64_t offset) const {
    return {scratch_ + offset, plan_.scratch.value_pitch};
  }
  Real* spare_row() const { return scratch_ + plan_.scratch.spare; }
  PanelState<Real> state_at(int64_t offset, int64_t index = 0) const {
    return {scratch_ + offset + index * plan_.scratch.state_elements, plan_.scratch.state_rows,
            width_};
  }

  // One head of a tensor that has tokens, or of a state.
  TensorRows tokens_of(const Layout& layout, void* data, int64_t head) const {
    return {layout, data, layout.batch_offset(problem_.batch, sequence_.item) + head * layout.head};
  }
  TensorRows state_of(const Layout& layout, void* data, int64_t head) const {
    return {layout, data,
            layout.batch_offset(problem_.batch, sequence_.state) + head * layout.head};
  }
  TensorRows given_q() const {
    return tokens_of(layouts_.q, data_.q, problem_.corrects ? key_head_ : head_);
  }
  TensorRows given_k() const { return tokens_of(layouts_.k, data_.k, key_head_); }
  TensorRows given_v() const { return tokens_of(layouts_.v, data_.v, value_head_); }
  TensorRows given_feature_decay() const {
    return tokens_of(layouts_.feature_log_decay, data_.feature_log_decay, value_head_);
  }

  bool has_queries() const { return problem_.queries_per_state > 0; }
  // Of the heads that have the same state, this one alone deals with the final one.
  bool owns_state() const { return head_ % larger<int64_t>(problem_.queries_per_state, 1) == 0; }

  // The task's columns of a row, and `last` after them if the state has a sum.
  void read_columns(const TensorRows& tensor, int64_t index, Real last, Real* row) const {
    store(row + (width_ - 1) / kLanes<Real> * kLanes<Real>, Vector<Real>{});
    if (tensor.present()) {
      read_run(tensor.at(index, first_column_), columns_, row);
    } else {
      fill_zeros(row, columns_);
    }
    if (plan_.has_sum) row[columns_] = last;
  }

  // Either tensor may be absent.
  void read_state(const TensorRows& matrix, const TensorRows& sum,
                  const PanelState<Real>& state) const {
    fill_zeros(state.data, state.elements());
    if (!matrix.present() && !sum.present()) return;
    Real* const row = spare_row();
    for (int64_t index = 0; index < chunk_.features; ++index) {
      read_columns(matrix, index, sum.present() ? read_first<Real>(sum.at(index)) : 0, row);
      state.for_each_vector(
          [&](int64_t column, Rows<Real> rows) { store(rows[index], load(row + column)); });
    }
  }

  void write_state(const PanelState<Real>& state, const TensorRows& matrix,
                   const TensorRows& sum) const {
    if (!matrix.present() && !sum.present()) return;
    Real* const row = spare_row();
    for (int64_t index = 0; index < chunk_.features; ++index) {
      state.for_each_vector(
          [&](int64_t column, Rows<Real> rows) { store(row + column, load(rows[index])); });
      if (matrix.present()) write_run<Real>(row, columns_, 1, matrix.at(index, first_column_));
      if (sum.present()) write_first(row[columns_], sum.at(index));
    }
  }

  void read_initial_state(const PanelState<Real>& state) const {
    read_state(state_of(layouts_.initial_state, data_.initial_state, value_head_),
               state_of(layouts_.initial_sum, data_.initial_sum, value_head_), state);
  }

  // Reads all that acts on the state, but for v, of the chunk that starts at the token `first`.
  void read_chunk(int64_t first, Real* decay_errors) {
    chunk_.tokens = smaller(kChunkTokens, sequence_.tokens.end - first);
    keys_in_chunk_ = clamped<int64_t>(keys_end_ - first, 0, chunk_.tokens);
    read_features(given_k(), first, keys_in_chunk_, chunk_.k, k_reciprocals_);
    if (problem_.corrects) read_gate(layouts_.beta, data_.beta, first, beta_);
    read_decays(first, decay_errors);
  }

  void read_queries(int64_t first) {
    read_features(given_q(), first, has_queries() ? chunk_.tokens : 0, chunk_.q, q_reciprocals_);
    for (int64_t token = 0; scale_of_q_ != 1 && token < chunk_.tokens; ++token) {
      scale_row(chunk_.q[token], chunk_.features, scale_of_q_);
    }
  }

  void read_values(int64_t first, Rows<Real> values) const {
    const TensorRows v = given_v();
    for (int64_t token = 0; token < keys_in_chunk_; ++token) {
      read_columns(v, first + token, 1, values[token]);
    }
    fill_zeros(values[keys_in_chunk_], (chunk_.tokens - keys_in_chunk_) * values.pitch);
  }

  // Only for float32 sums.
  bool is_chunked() const { return plan_.chunked && chunk_.tokens == kChunkTokens; }
  Real* slab() const { return scratch_ + plan_.scratch.slab; }

  // Without results, it leaves each token's error in `values`.
  template <bool kEmits>
  void sweep(const PanelState<Real>& state, Rows<Real> values, Rows<Real> out) {
    const auto sweep_with = [&](const auto& try_chunked) {
      for_each_panel<Real>(width_, [&]<int kVectors>(int64_t column) {
        const Rows<Real> panel{state.panel(column), kVectors * kLanes<Real>};
        const Rows<Real> results = kEmits ? out.from(0, column) : Rows<Real>{};
        if (try_chunked(panel, values.from(0, column), results)) return;
        auto* const run = problem_.corrects ? sweep_panel<kVectors, true, kEmits, Real>
                                            : sweep_panel<kVectors, false, kEmits, Real>;
        run(chunk_, panel.data, values.from(0, column), results, ahead_);
      });
      drop_if_faded(state);
    };
    if constexpr (sizeof(Real) == sizeof(float)) {
      if (is_chunked()) {
        using Use = ChunkedForm::Use;
        const ChunkedForm form(chunk_, kEmits ? Use::results : Use::state, state, slab(), ahead_);
        return sweep_with([&](auto... rows) { return form.sweep(rows...); });
      }
    }
    sweep_with([](auto... /*rows*/) { return false; });
  }

  // A state that only decays ends up as the smallest denormals, which rounding then keeps for
  // ever, and which many processors take a hundred cycles over.
  static void drop_if_faded(const PanelState<Real>& state) {
    constexpr auto kFaded = static_cast<Real>(sizeof(Real) == 4 ? 0x1p-135 : 0x1p-1050);
    const Real* const end = state.decay_errors();
    Vector<Real> largest{};
    for (const Real* at = state.data; at < end; at += kLanes<Real>) {
      largest += absolute(load(at)) < kFaded ? Vector<Real>{} : splat(Real{1});
      if (total_of(largest) != 0) return;
    }
    fill_zeros(state.data, end - state.data);
  }

  // Has the next sweep fetch k and the decays of the chunk that starts at `first`, and nothing else
  // so far. Returns how many tokens that chunk has.
  int64_t look_ahead_to(int64_t first) {
    const bool exists = first >= sequence_.tokens.begin;
    const int64_t count = exists ? smaller(kChunkTokens, sequence_.tokens.end - first) : 0;
    ahead_.clear();
    ahead_.add(given_k(), first, count, 0, chunk_.features);
    ahead_.add(given_feature_decay(), first, count, 0, chunk_.features);
    return count;
  }

  const CpuDeltaPlan& plan_;
  const DeltaProblem& problem_;
  const DeltaOperands<Layout>& layouts_;
  const DeltaData& data_;
  Real* scratch_;
  int64_t slice_;
  int64_t head_;
  int64_t value_head_;
  int64_t key_head_;
  delta::Sequence sequence_;
  int64_t first_column_;
  int64_t columns_;
  int64_t width_;     // with the column of the sum
  int64_t keys_end_;  // later tokens leave the state untouched
  Real scale_of_q_;
  Real scale_of_out_;
  Real beta_[kChunkTokens];
  Real q_reciprocals_[kChunkTokens];  // of the L2 norms
  Real k_reciprocals_[kChunkTokens];
  Chunk<Real> chunk_;
  int64_t keys_in_chunk_ = 0;
  Lookahead ahead_;

 private:
  // A small scale comes first, so that no sum overflows for want of it.
  bool scales_q() const { return !problem_.l2_norm && __builtin_fabs(problem_.scale) < 1; }

  int64_t group() const { return problem_.value_heads / problem_.key_heads; }

  int64_t find_keys_end() const {
    const Layout& layout = layouts_.key_lengths;
    if (!layout.present()) return sequence_.tokens.end;
    const Run length = tokens_of(layout, data_.key_lengths, 0).at(0);
    return layout.type == ElementType::int64 ? *length.as<int64_t>() : *length.as<int32_t>();
  }

  static void fill(Real* row, int64_t count, Vector<Real> value) {
    for (int64_t at = 0; at < count; at += kLanes<Real>) store(row + at, value);
  }

  // The chunk's rows after the first `count` are zeros.
  void read_features(const TensorRows& tensor, int64_t first, int64_t count, Rows<Real> rows,
                     Real* reciprocal_norms) const {
    const int64_t features = chunk_.features;
    for (int64_t token = 0; token < count; ++token) {
      read_run(tensor.at(first + token), features, rows[token]);
      apply_map(problem_.feature_map, rows[token], features);
    }
    if (problem_.l2_norm) normalize_rows(rows, count, features, reciprocal_norms);
    fill_zeros(rows[count], (chunk_.tokens - count) * rows.pitch);
  }

  void read_gate(const Layout& layout, void* data, int64_t first, Real* gates) const {
    read_run(tokens_of(layout, data, value_head_).first_column().from(first), keys_in_chunk_,
             gates);
  }

  void read_decays(int64_t first, Real* errors) {
    Real of_tokens[kChunkTokens] = {};
    if (layouts_.log_decay.present())
      read_gate(layouts_.log_decay, data_.log_decay, first, of_tokens);
    const TensorRows of_features = given_feature_decay();
    const int64_t features = chunk_.features;
    chunk_.reset_tokens = 0;
    for (int64_t token = 0; token < chunk_.tokens; ++token) {
      Real* const decay = chunk_.decay[token];
      VectorBits<Real> signs{};
      const auto factor_at = [&](int64_t at, Vector<Real> log_decay) {
        Vector<Real> error = load(errors + at);
        const Vector<Real> factor = decay_factor(log_decay + of_tokens[token], error);
        store(errors + at, error);
        signs |= bits_of(factor);
        return factor;
      };
      if (token >= keys_in_chunk_) {
        fill(decay, features, splat(Real{1}));
      } else if (of_features.present()) {
        read_run(of_features.at(first + token), features, decay);
        for (int64_t at = 0; at < features; at += kLanes<Real>) {
          store(decay + at, factor_at(at, load(decay + at)));
        }
      } else {
        fill(decay, features, factor_at(0, Vector<Real>{}));
      }
      chunk_.reset_tokens |= (any_sign(reinterpret<Vector<Real>>(signs)) ? 1U : 0U) << token;
      for (int64_t at = 0; problem_.corrects && at < features; at += kLanes<Real>) {
        store(chunk_.decayed_k[token] + at, load(decay + at) * load(chunk_.k[token] + at));
      }
    }
  }
};

// What a row is multiplied by to divide it. A row that sees nothing stays zero, even with no eps.
// A denominator that has overflowed gives NaN, since zeros would pass for a result.
template <typename Real>
Real reciprocal_or_zero(Real denominator) {
  return denominator == 0 ? Real{0} : 1 / denominator + 0 * denominator;
}

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
