// One task: a slice of the columns of one head's state, for one sequence. This is what both passes
// do with it: find its tensors, read a chunk of them, and take the state through that chunk.
#pragma once

#include "base/cpu/simd/feature_maps.hpp"
#include "base/cpu/simd/tensor_rows.hpp"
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
        // The smaller side of the product takes the scale, so that no sum overflows for want of it.
        scale_of_q_(__builtin_fabs(problem_.scale) < 1 ? problem_.scale : 1),
        scale_of_out_(static_cast<Real>(__builtin_fabs(problem_.scale) < 1 ? 1 : problem_.scale)),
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
    read_features(given_k(), first, keys_in_chunk_, 1, chunk_.k);
    if (problem_.corrects) read_gate(layouts_.beta, data_.beta, first, beta_);
    read_decays(first, decay_errors);
  }

  void read_queries(int64_t first) const {
    read_features(given_q(), first, has_queries() ? chunk_.tokens : 0, scale_of_q_, chunk_.q);
  }

  void read_values(int64_t first, Rows<Real> values) const {
    const TensorRows v = tokens_of(layouts_.v, data_.v, value_head_);
    for (int64_t token = 0; token < keys_in_chunk_; ++token) {
      prefetch_row(v, first + token, first_column_, columns_);
      read_columns(v, first + token, 1, values[token]);
    }
    fill_zeros(values[keys_in_chunk_], (chunk_.tokens - keys_in_chunk_) * values.pitch);
  }

  // Leaves each token's error in `values`.
  template <bool kEmits>
  void sweep(const PanelState<Real>& state, Rows<Real> values, Rows<Real> out) const {
    for_each_panel<Real>(width_, [&]<int kVectors>(int64_t column) {
      auto* const run = problem_.corrects ? sweep_panel<kVectors, true, kEmits, Real>
                                          : sweep_panel<kVectors, false, kEmits, Real>;
      run(chunk_, state.panel(column), values.from(0, column), out.from(0, column));
    });
    drop_if_faded(state);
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

  // The rows of the next chunk are often a page apart, where the processor would not foresee them.
  void prefetch_row(const TensorRows& tensor, int64_t token, int64_t column, int64_t count) const {
    if (token + kChunkTokens >= sequence_.tokens.end || tensor.layout().column != 1) return;
    const std::byte* const row = tensor.at(token + kChunkTokens, column).data;
    const int64_t bytes = count * size_of(tensor.layout().type);
    for (int64_t at = 0; at < bytes; at += kCacheLineBytes) prefetch<1>(row + at);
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
  double scale_of_q_;
  Real scale_of_out_;
  Real beta_[kChunkTokens];
  Chunk<Real> chunk_;
  int64_t keys_in_chunk_ = 0;

 private:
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
  void read_features(const TensorRows& tensor, int64_t first, int64_t count, double scale,
                     Rows<Real> rows) const {
    const int64_t features = chunk_.features;
    for (int64_t token = 0; token < count; ++token) {
      prefetch_row(tensor, first + token, 0, features);
      read_run(tensor.at(first + token), features, rows[token]);
    }
    for (int64_t token = 0; token < count; ++token) {
      apply_map(problem_.feature_map, rows[token], features);
      if (problem_.l2_norm) {
        normalize_row(rows[token], features, scale);
      } else if (scale != 1) {
        scale_row(rows[token], features, scale);
      }
    }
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
    const TensorRows of_features =
        tokens_of(layouts_.feature_log_decay, data_.feature_log_decay, value_head_);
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
        prefetch_row(of_features, first + token, 0, features);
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
