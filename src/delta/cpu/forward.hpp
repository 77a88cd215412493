// A task of the forward pass.
#pragma once

#include "delta/cpu/clear_rows.hpp"
#include "delta/cpu/task.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

template <typename Real>
class ForwardTask : Task<Real> {
  using Base = Task<Real>;
  using Base::ahead_, Base::chunk_, Base::columns_, Base::data_, Base::first_column_, Base::head_,
      Base::layouts_, Base::plan_, Base::problem_, Base::sequence_, Base::value_head_;

 public:
  using Base::Base;

  void run() {
    const auto [begin, end] = sequence_.tokens;
    if (sequence_.fate == delta::Fate::skipped) {
      const TensorRows out = this->tokens_of(layouts_.out, data_.out, head_);
      if (first_column_ == 0) clear_rows(out, 1, begin, end, problem_.value_features);
      return;
    }
    if (end - begin == 1 && try_step_in_place()) return;

    const PanelState<Real> state = this->state_at(plan_.scratch.state);
    this->read_initial_state(state);
    for (int64_t first = begin; first < end; first += kChunkTokens) {
      read(first, state.decay_errors());
      look_ahead(first);
      this->template sweep<true>(state, values(), results());
      write_results(first);
    }
    if (!this->owns_state()) return;
    this->write_state(state, this->state_of(layouts_.final_state, data_.final_state, value_head_),
                      this->state_of(layouts_.final_sum, data_.final_sum, value_head_));
  }

 private:
  Rows<Real> values() const { return this->value_rows(plan_.scratch.values); }
  Rows<Real> results() const { return this->value_rows(plan_.scratch.out); }

  void read(int64_t first, Real* decay_errors) {
    this->read_chunk(first, decay_errors);
    this->read_queries(first);
    this->read_values(first, values());
  }

  void look_ahead(int64_t first) {
    const int64_t next = first + kChunkTokens;
    const int64_t count = this->look_ahead_to(next);
    ahead_.add(this->given_v(), next, count, first_column_, columns_);
    if (!this->has_queries()) return;
    ahead_.add(this->given_q(), next, count, 0, chunk_.features);
    ahead_.add(this->tokens_of(layouts_.out, data_.out, head_), first, chunk_.tokens, first_column_,
               columns_);
  }

  // Moving the state is most of a single token's time, so it is used where it lies if it can be.
  bool try_step_in_place() {
    const auto fits = [](const Layout& layout) {
      return size_of(layout.type) == sizeof(Real) && layout.column == 1;
    };
    if (!problem_.corrects || columns_ % kLanes<Real> != 0) return false;
    if (!fits(layouts_.initial_state) || !fits(layouts_.final_state)) return false;
    fill_zeros(this->spare_row(), plan_.scratch.state_rows);
    read(sequence_.tokens.begin, this->spare_row());
    if (chunk_.resets(0)) return false;

    const auto rows_of = [&](const Layout& layout, void* data) {
      const Run first = this->state_of(layout, data, value_head_).at(0, first_column_);
      return Rows<Real>{first.as<Real>(), layout.row};
    };
    const Rows<Real> before = rows_of(layouts_.initial_state, data_.initial_state);
    const Rows<Real> after = rows_of(layouts_.final_state, data_.final_state);
    for_each_panel<Real, kVectorBytes == 64 ? 8 : 4>(columns_, [&]<int kVectors>(int64_t column) {
      step_panel<kVectors>(chunk_, before.from(0, column), after.from(0, column),
                           values()[0] + column, results()[0] + column);
    });
    write_results(sequence_.tokens.begin);
    return true;
  }

  void write_results(int64_t first) const {
    if (!this->has_queries()) return;
    const TensorRows out = this->tokens_of(layouts_.out, data_.out, head_);
    const TensorRows denominators =
        this->tokens_of(layouts_.denominators, data_.denominators, head_);
    for (int64_t token = 0; token < chunk_.tokens; ++token) {
      const Real* const row = results()[token];
      Real factor = this->scale_of_out_;
      if (problem_.normalize) {
        const Real denominator = factor * row[columns_] + static_cast<Real>(problem_.eps);
        factor *= reciprocal_or_zero(denominator);
        if (denominators.present()) write_first(denominator, denominators.at(first + token));
      }
      write_run(row, columns_, factor, out.at(first + token, first_column_));
    }
  }
};

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
