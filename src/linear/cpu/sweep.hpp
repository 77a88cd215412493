// One task of a sweep. It takes 16 tokens a step: their scores then add a quarter to the products
// with the state, which stays in the first-level cache.
//
// The normaliser's feature is simply appended to its operands, so the state's sum is one more
// column or row of its matrix.
#pragma once

#include <cstdint>

#include "base/key_range.hpp"
#include "linear/cpu/rows.hpp"
#include "linear/sweep_task.hpp"

namespace attentile::cpu::ATTENTILE_ISA::linear_kernels {

template <typename Real>
class SweepWorker {
 public:
  SweepWorker(const Sweep& sweep, uint32_t index, Scratch<Real> scratch)
      : sweep_(sweep),
        task_(sweep, index),
        first_u_(task_.u_slice * kCpuSweepColumns),
        columns_(smaller(sweep.u_columns - first_u_, kCpuSweepColumns)),
        extra_x_(sweep.tracks_sum && sweep.u_is_key_sized()),
        extra_u_(sweep.tracks_sum && !sweep.u_is_key_sized()),
        depth_(sweep.x_columns + (extra_x_ ? 1 : 0)),
        width_(columns_ + (extra_u_ ? 1 : 0)),
        x_rows_(sweep.x, task_.head_id, task_.x_end, 0, sweep.x_columns),
        y_rows_(sweep.y, task_.head_id, task_.y_end, 0, sweep.x_columns),
        u_rows_(sweep.u, task_.head_id, task_.y_end, first_u_, columns_),
        gate_(sweep.gate, task_.head_id, task_.x_end, first_u_, columns_),
        results_(rows_of(sweep.result, task_.head_id, first_u_)),
        denominators_(rows_of(sweep.denominators, task_.head_id)),
        log_decay_(rows_of(sweep.log_decay, task_.head_id)),
        queries_(sweep, task_.head_id),
        x_(scratch.take(kStepTokens, depth_)),
        y_(scratch.take(kStepTokens, depth_)),
        u_(scratch.take(kStepTokens, width_)),
        y_transposed_(scratch.take(y_.pitch, kStepTokens)),
        scores_(scratch.take(kStepTokens, kStepTokens)),
        result_(scratch.take(kStepTokens + 1, width_)),
        state_(scratch.take(depth_, width_)),
        errors_(scratch.take(depth_, width_)),
        compensates_(sweep.absorbs && sweep.y.view.layout.type == ElementType::float32 &&
                     task_.end - task_.begin > kMostPlainTokens) {}

  void run() {
    y_.clear(kStepTokens);
    u_.clear(kStepTokens);
    read_state();
    double lasting = 1;
    bool resets = false;
    const int64_t steps = ceil_div(task_.end - task_.begin, kStepTokens);
    for (int64_t n = 0; n < steps; ++n) {
      first_ = task_.begin + (sweep_.reversed() ? steps - 1 - n : n) * kStepTokens;
      count_ = smaller(task_.end - first_, kStepTokens);
      const int64_t entry = sweep_.reversed() ? first_ + kStepTokens : first_;
      if (sweep_.trace.matrix.present() && (n == 0 || entry % kChunkTokens == 0)) {
        write_state(sweep_.trace, first_ / kChunkTokens);
      }
      read_step();
      if (sweep_.emits) emit();
      if (sweep_.absorbs) absorb();
      lasting *= decays_.total;
      resets |= decays_.resets;
    }
    write_state(sweep_.end, task_.segment);
    if (sweep_.segment_decay.present() && task_.u_slice == 0) {
      *sweep_.segment_decay.find<double>(task_.head_id, task_.segment) =
          lasting_share(lasting, resets);
    }
  }

 private:
  // The roundings of similar tokens all lean one way. Over more tokens than this they would show in
  // a float32 result, so the state is summed by Kahan's method.
  static constexpr int64_t kMostPlainTokens = 4096;

  bool decays() const { return sweep_.log_decay.present(); }
  Real y_factor(int64_t j) const { return sweep_.reversed() ? queries_.factor(first_ + j) : 1; }
  bool weighted() const {
    return decays() || (sweep_.reversed() && (sweep_.factors.present() || sweep_.scale != 1));
  }

  void read_step() {
    const int64_t ahead = sweep_.reversed() ? -kStepTokens : kStepTokens;
    if (sweep_.emits) x_rows_.read(first_, count_, x_, ahead);
    if (sweep_.absorbs) {
      y_rows_.read(first_, count_, y_, ahead);
      u_rows_.read(first_, count_, u_, ahead);
    }
    if (decays()) decays_.template read<Real>(log_decay_, first_, count_, task_.visible.keys);
    for (int64_t t = 0; sweep_.tracks_sum && t < count_; ++t) {
      const Real of_key = first_ + t < task_.visible.keys ? 1 : 0;
      const Real of_query = queries_.extra(first_ + t);
      if (extra_u_) {
        u_.row(t)[columns_] = of_key;
      } else {
        x_.row(t)[depth_ - 1] = sweep_.reversed() ? of_key : of_query;
        y_.row(t)[depth_ - 1] = sweep_.reversed() ? of_query : of_key;
      }
    }
  }

  void emit() {
    result_.clear(count_);
    result_.add_product(x_.left(), state_, count_, depth_, width_);
    for (int64_t i = 0; decays() && i < count_; ++i)
      scale_row(result_.row(i), width_, from_state(i));
    if (sweep_.absorbs) {
      score();
      result_.add_product(scores_.left(), u_, count_, count_, width_);
    }
    const bool doubtful = !all_finite(result_.data, count_, width_, result_.pitch);
    for (int64_t i = 0; i < count_; ++i) {
      if (doubtful && !all_finite(result_.row(i), 1, width_, 0)) redo_row(i);
      write_row(first_ + i, result_.row(i));
    }
  }

  // The products above multiply what a row cannot see by zero, which does not hide a NaN or an
  // infinity. This takes only what it sees, in the same order, so that the bits are the same.
  void redo_row(int64_t i) const {
    const Tile<Real> result = result_.from_row(i);
    if (first_ + i >= task_.x_end) return result.clear(1);
    const Range<int64_t> seen = sweep_.absorbs ? seen_by(i) : Range<int64_t>{};
    // With such a term the row is rightly NaN, so inputs that are full of them cost little.
    const Real term = seen.covers(i, 1) ? scores_.row(i)[i] : depth_ > 0 ? *x_.row(i) : 0;
    if (__builtin_isnan(term) != 0) return;
    result.clear(1);
    // A state that nothing has entered yet must not turn an infinite x into NaN.
    if (sees_state(i) && (seen.empty() || !state_is_zero())) {
      result.add_product(x_.from_row(i).left(), state_, 1, depth_, width_);
      if (decays()) scale_row(result.data, width_, from_state(i));
    }
    if (seen.empty()) return;
    result.add_product({scores_.row(i) + seen.begin, 0, 1}, u_.from_row(seen.begin), 1, seen.size(),
                       width_);
  }

  // The step's tokens whose y and u reach its i-th.
  Range<int64_t> seen_by(int64_t i) const {
    const Range<int64_t> present{0, smaller(task_.y_end - first_, count_)};
    if (sweep_.reversed()) return present.intersect({i, decays() ? decays_.next_reset[i] : count_});
    return present.intersect({decays() ? decays_.last_reset[i] : 0, i + 1});
  }

  bool sees_state(int64_t i) const {
    if (!decays_.resets) return true;
    return sweep_.reversed() ? decays_.next_reset[i] == count_ : decays_.last_reset[i] < 0;
  }

  double from_state(int64_t i) const {
    return sweep_.reversed() ? decays_.after[i] : decays_.through[i];
  }

  bool state_is_zero() const {
    for (int64_t x = 0; x < depth_; ++x) {
      for (int64_t u = 0; u < width_; ++u) {
        if (state_.row(x)[u] != 0) return false;
      }
    }
    return true;
  }

  void score() {
    transpose_step(y_, depth_, y_transposed_);
    scores_.clear(count_);
    scores_.add_product(x_.left(), y_transposed_, count_, depth_, count_);
    const bool reversed = sweep_.reversed();
    Vector<Real> lanes{};
    for (int lane = 0; lane < kLanes<Real>; ++lane) lanes[lane] = static_cast<Real>(lane);
    for (int64_t i = 0; i < count_; ++i) {
      transform(scores_.row(i), count_, [&](Vector<Real> scores, int64_t first) {
        const Vector<Real> own = splat(static_cast<Real>(i - first));
        return (reversed ? lanes >= own : lanes <= own) ? scores : Vector<Real>{};
      });
    }
    for (int64_t later = 0; weighted() && later < count_; ++later) {
      double weight = y_factor(later);
      for (int64_t earlier = later; earlier >= 0; --earlier) {
        (reversed ? scores_.row(earlier)[later] : scores_.row(later)[earlier]) *=
            static_cast<Real>(weight);
        if (decays()) weight *= decays_.own[earlier];
      }
    }
  }

  void write_row(int64_t token, Real* row) const {
    Real factor = sweep_.reversed() ? 1 : queries_.factor(token);
    if (sweep_.normalizes) {
      const Real denominator = factor * row[columns_] + static_cast<Real>(sweep_.eps);
      factor = quotient_or_zero(factor, denominator);
      if (sweep_.denominators.present() && task_.u_slice == 0) {
        *denominators_.at(token).as<Real>() = denominator;
      }
    }
    if (columns_ == 0) return;
    gate_.apply_slope(token, row, result_.row(kStepTokens));
    write_run(row, columns_, factor, results_.at(token));
  }

  void absorb() {
    for (int64_t j = 0; weighted() && j < count_; ++j) {
      const double decay = !decays()           ? 1
                           : sweep_.reversed() ? decays_.through[j]
                                               : decays_.after[j];
      scale_row(u_.row(j), width_, decay * y_factor(j));
    }
    Range<int64_t> lasting{0, count_};
    if (decays_.resets) {
      clear_state();
      lasting = !sweep_.reversed()          ? Range<int64_t>{decays_.last_reset[count_ - 1], count_}
                : decays_.last_reset[0] < 0 ? Range<int64_t>{0, decays_.next_reset[0]}
                                            : Range<int64_t>{};
    } else if (decays()) {
      fade();
    }
    state_.add_product(y_.from_row(lasting.begin).left_transposed(), u_.from_row(lasting.begin),
                       depth_, lasting.size(), width_,
                       compensates_ ? errors_.data - state_.data : 0);
  }

  // The factor is applied in two parts, as its rounding error would recur at every step.
  void fade() {
    const Real keep = decays_.total > 0.5 ? 1 : static_cast<Real>(decays_.total);
    const Vector<Real> rest = splat(static_cast<Real>(decays_.total - keep));
    // An infinity takes no part in the small term, whose sign could make NaN of it.
    const auto bounded = [](Vector<Real> x) { return is_finite(x) ? x : Vector<Real>{}; };
    for (int64_t x = 0; x < depth_; ++x) {
      Real* const row = state_.row(x);
      if (compensates_) {
        // The small part joins the errors, which the next sum takes off.
        transform(errors_.row(x), width_, [&](Vector<Real> error, int64_t column) {
          return multiply_add(error - bounded(load(row + column)), rest, error * keep);
        });
        if (keep != 1) scale_row(row, width_, keep);
      } else {
        transform(row, width_, [&](auto value, int64_t) {
          return multiply_add(bounded(value), rest, value * keep);
        });
      }
    }
  }

  // Calls copy(held, stored, bytes) for the elements that both have.
  template <typename Copy>
  void for_each_element(const StateView& view, int64_t part, bool with_sum,
                        const Copy& copy) const {
    const StateBlock<Real> matrix(sweep_, view.matrix, task_.head_id, part, 0, first_u_);
    for (int64_t x = 0; matrix.data != nullptr && x < sweep_.x_columns; ++x) {
      Real* const held = state_.row(x);
      Real* const stored = matrix.data + x * matrix.x_stride;
      int64_t u = 0;
      for (; matrix.u_stride == 1 && u + kLanes<Real> <= columns_; u += kLanes<Real>) {
        copy(held + u, stored + u, kVectorBytes);
      }
      for (; u < columns_; ++u) copy(held + u, stored + u * matrix.u_stride, sizeof(Real));
    }
    Real* const sum = with_sum ? view.sum.find<Real>(task_.head_id, part) : nullptr;
    for (int64_t i = 0; sum != nullptr && i < (extra_x_ ? columns_ : depth_); ++i) {
      copy(extra_x_ ? state_.row(depth_ - 1) + i : state_.row(i) + columns_,
           sum + (extra_x_ ? first_u_ + i : i) * view.sum.layout.row, sizeof(Real));
    }
  }

  void clear_state() const {
    state_.clear(depth_);
    if (compensates_) errors_.clear(depth_);
  }

  void read_state() const {
    clear_state();
    for_each_element(sweep_.start, task_.segment, sweep_.tracks_sum,
                     [](Real* held, const Real* stored, uint64_t bytes) {
                       __builtin_memcpy(held, stored, bytes);
                     });
  }

  void write_state(const StateView& view, int64_t part) const {
    for_each_element(view, part, task_.owns_sum(sweep_),
                     [](const Real* held, Real* stored, uint64_t bytes) {
                       __builtin_memcpy(stored, held, bytes);
                     });
  }

  const Sweep& sweep_;
  SweepTask task_;
  int64_t first_u_;
  int64_t columns_;  // of u, in this slice
  bool extra_x_;
  bool extra_u_;
  int64_t depth_;  // the state's rows
  int64_t width_;  // and its columns
  MappedRows x_rows_;
  MappedRows y_rows_;
  MappedRows u_rows_;
  MappedRows gate_;
  TensorRows results_;
  TensorRows denominators_;
  TensorRows log_decay_;
  QueryTerms<Real> queries_;
  Tile<Real> x_;
  Tile<Real> y_;
  Tile<Real> u_;
  Tile<Real> y_transposed_;
  Tile<Real> scores_;
  Tile<Real> result_;
  Tile<Real> state_;
  Tile<Real> errors_;  // by how much the state is too large
  bool compensates_;
  Decays<kStepTokens> decays_;
  int64_t first_ = 0;  // the step's tokens
  int64_t count_ = 0;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::linear_kernels
