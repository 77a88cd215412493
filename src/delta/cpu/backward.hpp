// A task of the backward pass.
//
// It cuts the sequence into segments, and takes the last first. A sweep forwards finds the state
// before each chunk of the segment, and each token's error. The chunks are then undone one by one.
#pragma once

#include "delta/cpu/chunked/gradients.hpp"
#include "delta/cpu/key_gradients.hpp"
#include "delta/cpu/task.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

template <typename Real>
class BackwardTask : Task<Real> {
  using Base = Task<Real>;
  using Base::ahead_, Base::chunk_, Base::columns_, Base::data_, Base::first_column_, Base::head_,
      Base::key_rows, Base::layouts_, Base::plan_, Base::problem_, Base::sequence_, Base::state_at,
      Base::state_of, Base::tokens_of, Base::value_head_, Base::value_rows, Base::width_;

 public:
  using Base::Base;

  // Returns whether a denominator had overflowed in the forward pass.
  bool run() {
    const delta::CpuScratch& scratch = plan_.scratch;
    const int64_t chunks = ceil_div<int64_t>(sequence_.tokens.size(), kChunkTokens);
    const int64_t length = plan_.segment_chunks;
    const int64_t segments = ceil_div(chunks, length);
    const PanelState<Real> state = state_at(scratch.state);
    this->read_initial_state(state);
    for (int64_t chunk = 0; chunk < (segments - 1) * length; ++chunk) {
      if (chunk % length == 0) copy(state, state_at(scratch.segment_states, chunk / length));
      redo(chunk, state);
    }

    const PanelState<Real> gradient = state_at(scratch.grad_state);
    read_final_gradient(gradient);
    for (int64_t segment = segments - 1; segment >= 0; --segment) {
      if (segment < segments - 1) copy(state_at(scratch.segment_states, segment), state);
      const int64_t first = segment * length;
      const int64_t count = smaller(length, chunks - first);
      for (int64_t at = 0; at < count; ++at) {
        copy(state, state_at(scratch.chunk_states, at));
        redo(first + at, state);
      }
      for (int64_t at = count - 1; at >= 0; --at) {
        undo(first + at, state_at(scratch.chunk_states, at), gradient);
      }
    }
    this->write_state(gradient,
                      state_of(layouts_.grad_initial_state, data_.grad_initial_state, head_),
                      state_of(layouts_.grad_initial_sum, data_.grad_initial_sum, head_));
    return met_overflow_;
  }

 private:
  static void copy(const Real* from, int64_t count, Real* to) {
    __builtin_memcpy(to, from, static_cast<uint64_t>(count) * sizeof(Real));
  }
  static void copy(const PanelState<Real>& from, const PanelState<Real>& to) {
    copy(from.data, from.elements(), to.data);
  }

  int64_t first_token_of(int64_t chunk) const {
    return sequence_.tokens.begin + chunk * kChunkTokens;
  }
  Rows<Real> errors_of(int64_t chunk) const {
    return value_rows(plan_.scratch.values).from(chunk % plan_.segment_chunks * kChunkTokens, 0);
  }

  void read_final_gradient(const PanelState<Real>& gradient) const {
    if (!this->owns_state()) return fill_zeros(gradient.data, gradient.elements());
    this->read_state(state_of(layouts_.grad_final_state, data_.grad_final_state, value_head_),
                     state_of(layouts_.grad_final_sum, data_.grad_final_sum, value_head_),
                     gradient);
  }

  void redo(int64_t chunk, const PanelState<Real>& state) {
    const Rows<Real> errors = errors_of(chunk);
    this->read_chunk(first_token_of(chunk), state.decay_errors());
    this->read_values(first_token_of(chunk), errors);
    const int64_t next = first_token_of(chunk + 1);
    ahead_.add(this->given_v(), next, this->look_ahead_to(next), first_column_, columns_);
    this->template sweep<false>(state, errors, errors);
  }

  // Takes the state's gradient from the chunk's end to its start, and writes the tokens' gradients.
  void undo(int64_t chunk, const PanelState<Real>& start, const PanelState<Real>& gradient) {
    const delta::CpuScratch& scratch = plan_.scratch;
    const int64_t first = first_token_of(chunk);
    const Rows<Real> errors = errors_of(chunk);
    const KeyGradients<Real> rows{
        .grad_out = value_rows(scratch.out),
        .updates = problem_.corrects ? value_rows(scratch.updates) : errors,
        .grad_predicted = value_rows(scratch.grad_updates),
        .q = key_rows(scratch.grad_q),
        .k = key_rows(scratch.grad_k),
        .log_decay = key_rows(scratch.grad_decay)};
    this->read_chunk(first, start.decay_errors());
    this->read_queries(first);
    read_grad_out(first, rows.grad_out);
    look_back(chunk);
    if constexpr (sizeof(Real) == sizeof(float)) {
      if (this->is_chunked()) {
        ChunkedGradients form(chunk_, gradient, this->slab(), ahead_);
        return undo_with(form, first, errors, rows, start, gradient);
      }
    }
    NotChunked form;
    undo_with(form, first, errors, rows, start, gradient);
  }

  struct NotChunked {
    bool sweep_back(auto... /*rows*/) const { return false; }
    bool find(const auto&... /*arguments*/) const { return false; }
  };

  // The recurrence does whatever `form` gives up.
  void undo_with(auto& form, int64_t first, Rows<Real> errors, const KeyGradients<Real>& rows,
                 const PanelState<Real>& start, const PanelState<Real>& gradient) {
    const PanelState<Real> end = state_at(plan_.scratch.grad_state, 1);
    for_each_panel<Real>(width_, [&]<int kVectors>(int64_t column) {
      const Rows<Real> panel{gradient.panel(column), kVectors * kLanes<Real>};
      const Rows<Real> grad_out = rows.grad_out.from(0, column);
      const Rows<Real> grad_updates = rows.grad_predicted.from(0, column);
      copy(panel.data, gradient.rows * panel.pitch, end.panel(column));
      if (form.sweep_back(panel, grad_out, grad_updates)) return;
      auto* const run = problem_.corrects ? sweep_panel_back<kVectors, true, Real>
                                          : sweep_panel_back<kVectors, false, Real>;
      run(chunk_, panel.data, grad_out, grad_updates, ahead_);
    });
    Base::drop_if_faded(gradient);
    finish_values(first, errors, rows);

    if (!layouts_.grad_q.present() && !layouts_.grad_k.present() &&
        !layouts_.grad_log_decay.present() && !layouts_.grad_feature_log_decay.present()) {
      return;
    }
    Real grad_log_decay[kChunkTokens] = {};
    if (!form.find(start, end, rows, grad_log_decay)) {
      find_key_gradients(chunk_, problem_.corrects, start, end.data, rows);
      finish_feature_decays(first, rows.log_decay, grad_log_decay);
    }
    write_gates(grad_log_decay, first, layouts_.grad_log_decay, data_.grad_log_decay);
    write_features({rows.q, chunk_.q, this->q_reciprocals_, this->scale_of_q_, chunk_.tokens},
                   first, this->given_q(), part_of(layouts_.grad_q, data_.grad_q));
    write_features({rows.k, chunk_.k, this->k_reciprocals_, 1, this->keys_in_chunk_}, first,
                   this->given_k(), part_of(layouts_.grad_k, data_.grad_k));
  }

  // What the rest of this chunk's work needs, and then the inputs of the chunk before.
  void look_back(int64_t chunk) {
    const int64_t earlier = first_token_of(chunk - 1);
    const int64_t count = this->look_ahead_to(earlier);
    const int64_t first = first_token_of(chunk);
    const int64_t tokens = chunk_.tokens;
    const int64_t features = chunk_.features;
    const int64_t pitch_bytes = plan_.scratch.value_pitch * static_cast<int64_t>(sizeof(Real));
    ahead_.add(errors_of(chunk).data, pitch_bytes, pitch_bytes, tokens);
    ahead_.add(part_of(layouts_.grad_q, data_.grad_q), first, tokens, 0, features);
    ahead_.add(part_of(layouts_.grad_k, data_.grad_k), first, tokens, 0, features);
    ahead_.add(part_of(layouts_.grad_feature_log_decay, data_.grad_feature_log_decay), first,
               tokens, 0, features);
    ahead_.add(tokens_of(layouts_.grad_v, data_.grad_v, head_), first, tokens, first_column_,
               columns_);
    if (!this->has_queries()) return;
    ahead_.add(this->given_q(), earlier, count, 0, features);
    ahead_.add(tokens_of(layouts_.grad_out, data_.grad_out, head_), earlier, count, first_column_,
               columns_);
  }

  // With `normalize`, it is the gradient of the row before the division, and of its denominator.
  void read_grad_out(int64_t first, Rows<Real> rows) {
    if (!this->has_queries()) return fill_zeros(rows.data, chunk_.tokens * rows.pitch);
    const TensorRows grad_out = tokens_of(layouts_.grad_out, data_.grad_out, head_);
    const TensorRows out = tokens_of(layouts_.out, data_.out, head_);
    const TensorRows denominators = tokens_of(layouts_.denominators, data_.denominators, head_);
    for (int64_t token = 0; token < chunk_.tokens; ++token) {
      Real* const row = rows[token];
      this->read_columns(grad_out, first + token, 0, row);
      Real factor = this->scale_of_out_;
      if (problem_.normalize) {
        read_run(out.at(first + token), columns_, this->spare_row());
        row[columns_] = -dot(row, this->spare_row(), columns_);
        const Real denominator = read_first<Real>(denominators.at(first + token));
        factor *= reciprocal_or_zero(denominator);
        met_overflow_ |= __builtin_isinf(denominator) != 0;
      }
      if (factor != 1) scale_row(row, width_, factor);
    }
  }

  // Of a gradient to which every slice of the columns contributes.
  TensorRows part_of(const Layout& layout, void* data) const {
    return tokens_of(layout, data, head_ * plan_.slices + this->slice_);
  }

  void write_gates(const Real* gradients, int64_t first, const Layout& layout, void* data) const {
    if (!layout.present()) return;
    write_run<Real>(gradients, chunk_.tokens, 1, part_of(layout, data).first_column().from(first));
  }

  // `rows.grad_predicted` arrives with the gradients of the updates. This writes those of v and
  // beta, and leaves what the key gradients need.
  void finish_values(int64_t first, Rows<Real> errors, const KeyGradients<Real>& rows) const {
    const TensorRows grad_v = tokens_of(layouts_.grad_v, data_.grad_v, head_);
    Real grad_beta[kChunkTokens] = {};
    for (int64_t token = 0; token < chunk_.tokens; ++token) {
      Real* const gradient = rows.grad_predicted[token];
      const Real beta = problem_.corrects ? chunk_.beta[token] : 1;
      if (grad_v.present()) {
        write_run(token < this->keys_in_chunk_ ? gradient : chunk_.zeros, columns_, beta,
                  grad_v.at(first + token, first_column_));
      }
      if (!problem_.corrects) continue;
      grad_beta[token] = dot(gradient, errors[token], columns_);
      for (int64_t at = 0; at < columns_; at += kLanes<Real>) {
        store(rows.updates[token] + at, load(errors[token] + at) * beta);
        store(gradient + at, load(gradient + at) * -beta);
      }
    }
    write_gates(grad_beta, first, layouts_.grad_beta, data_.grad_beta);
  }

  // Writes the gradient of feature_log_decay, and sums each of its rows.
  void finish_feature_decays(int64_t first, Rows<Real> rows, Real* of_tokens) const {
    const TensorRows of_features =
        part_of(layouts_.grad_feature_log_decay, data_.grad_feature_log_decay);
    for (int64_t token = 0; token < chunk_.tokens; ++token) {
      Real* const row = rows[token];
      if (token >= this->keys_in_chunk_) fill_zeros(row, chunk_.features);
      clear_padding(row, chunk_.features);
      of_tokens[token] = dot<Real>(row, chunk_.ones, chunk_.features);
      if (of_features.present()) {
        write_run<Real>(row, chunk_.features, 1, of_features.at(first + token));
      }
    }
  }

  // The chunk's q or k, as the recurrence sees it.
  struct Features {
    Rows<Real> gradients;
    Rows<Real> rows;
    const Real* reciprocal_norms;
    Real scale;
    int64_t count;  // the gradients of later rows are zeros
  };

  // Takes the gradients back through the norm or the feature map.
  void write_features(const Features& of, int64_t first, const TensorRows& input,
                      const TensorRows& target) const {
    if (!target.present()) return;
    const int64_t features = chunk_.features;
    for (int64_t token = 0; token < of.count; ++token) {
      Real* const gradient = of.gradients[token];
      if (problem_.l2_norm) {
        remove_along(of.rows[token], gradient, features);
      } else if (problem_.feature_map != FeatureMap::none) {
        read_run(input.at(first + token), features, this->spare_row());
        apply_slope(problem_.feature_map, this->spare_row(), gradient, features);
      }
      write_run(gradient, features, problem_.l2_norm ? of.reciprocal_norms[token] : of.scale,
                target.at(first + token));
    }
    for (int64_t token = of.count; token < chunk_.tokens; ++token) {
      write_run<Real>(chunk_.zeros, features, 1, target.at(first + token));
    }
  }

  bool met_overflow_ = false;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
