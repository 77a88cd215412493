// Brings tokens' rows into a worker's scratch memory.
#pragma once

#include <cstdint>

#include "base/cpu/simd/feature_maps.hpp"
#include "base/cpu/simd/product.hpp"
#include "base/cpu/simd/tensor_rows.hpp"
#include "linear/sweep.hpp"
#include "linear/tiles.hpp"

namespace attentile::cpu::ATTENTILE_ISA::linear_kernels {

// Rows are read this many at a time, which is whole vectors when they are transposed.
inline constexpr int64_t kStepTokens = kCpuRowAlignment;

template <typename Real>
struct Tile {
  Real* data;
  int64_t pitch;

  Real* row(int64_t index) const { return data + index * pitch; }
  Tile from_row(int64_t index) const { return {row(index), pitch}; }
  LeftFactor<Real> left() const { return {data, pitch, 1}; }
  LeftFactor<Real> left_transposed() const { return {data, 1, pitch}; }
  void clear(int64_t rows) const { fill_zeros(data, rows * pitch); }

  // `errors` is as in AddTo.
  void add_product(LeftFactor<Real> left, Tile right, int64_t rows, int64_t depth, int64_t columns,
                   int64_t errors = 0) const {
    ATTENTILE_ISA::add_product<Gaps::none>(left, RightFactor<Real>{right.data, right.pitch}, rows,
                                           depth, columns, AddTo<Real>{data, pitch, errors});
  }
};

template <typename Real>
struct Scratch {
  Real* next;

  Tile<Real> take(int64_t rows, int64_t columns) {
    const Tile<Real> tile{next, cpu_pitch(columns)};
    next += rows * tile.pitch;
    return tile;
  }
};

// Replaces each vector of a row by change(vector, its first column).
template <typename Real, typename Change>
ATTENTILE_INLINE void transform(Real* row, int64_t count, const Change& change) {
  for (int64_t column = 0; column < count; column += kLanes<Real>) {
    store(row + column, change(load(row + column), column));
  }
}

// One head's matrix in a tensor, from some column on.
inline TensorRows rows_of(const HeadView& view, const HeadId& head_id, int64_t first_column = 0) {
  return {view.layout, view.data, view.offset(head_id, 0) + first_column * view.layout.column};
}

// An operand of a product: mapped, and zero from its end on.
class MappedRows {
 public:
  MappedRows(const MappedView& given, const HeadId& head_id, int64_t end, int64_t first_column,
             int64_t columns)
      : rows_(rows_of(given.view, head_id, first_column)),
        map_(given.map),
        end_(end),
        columns_(columns) {}

  int64_t columns() const { return columns_; }

  // Padding is finite. The rows `ahead` further on are prefetched.
  template <typename Real>
  void read(int64_t first, int64_t count, Tile<Real> tile, int64_t ahead = 0) const {
    for (int64_t index = 0; index < count; ++index) {
      Real* const row = tile.row(index);
      if (first + index >= end_ || columns_ == 0) {
        fill_zeros(row, tile.pitch);
        continue;
      }
      read_run(rows_.at(first + index), columns_, row);
      prefetch_row(first + index + ahead);
      apply_map(map_, row, columns_);
    }
  }

  // Multiplies a row by the slope of the map at the token's. `spare` has room for one row.
  template <typename Real>
  void apply_slope(int64_t token, Real* gradient, Real* spare) const {
    if (map_ == FeatureMap::none || token >= end_) return;
    read_run(rows_.at(token), columns_, spare);
    ATTENTILE_ISA::apply_slope(map_, spare, gradient, columns_);
  }

 private:
  // The hardware does not follow rows that lie far apart, nor across pages.
  void prefetch_row(int64_t index) const {
    if (index < 0 || index >= end_ || rows_.layout().column != 1) return;
    const Run row = rows_.at(index);
    for (int64_t at = 0; at < columns_ * size_of(row.type); at += kCacheLineBytes) {
      prefetch<1>(row.data + at);
    }
  }

  TensorRows rows_;
  FeatureMap map_;
  int64_t end_;
  int64_t columns_;
};

// Of kStepTokens rows. It writes whole squares, so up to a vector's length of rows too many.
template <typename Real>
void transpose_step(Tile<Real> source, int64_t columns, Tile<Real> target) {
  for (int64_t column = 0; column < columns; column += kLanes<Real>) {
    for_each_lane(
        source.data + column, source.pitch, kStepTokens,
        [=](int lane, int64_t row, auto x) { store(target.row(column + lane) + row, x); });
  }
}

// The decays of up to kCount tokens, as products in float64: they cannot overflow or cancel.
template <int kCount>
struct Decays {
  double own[kCount];
  double through[kCount];  // of the tokens up to and with this one
  double after[kCount];    // of those that follow it
  double total = 1;
  // Where each token's document has its reset, or -1; and the next reset, or the count.
  int64_t last_reset[kCount];
  int64_t next_reset[kCount];
  bool resets = false;

  template <typename Real>
  void read(const TensorRows& log_decay, int64_t first, int64_t count, int64_t visible_keys) {
    Real logs[kCount] = {};
    const int64_t visible = clamped<int64_t>(visible_keys - first, 0, count);
    if (visible > 0) read_run(log_decay.first_column().from(first), visible, logs);
    total = 1;
    for (int64_t t = 0; t < count; ++t) through[t] = total *= own[t] = __builtin_exp(logs[t]);
    double rest = 1;
    for (int64_t t = count - 1; t >= 0; rest *= own[t--]) after[t] = rest;

    const auto is_reset = [&](int64_t t) { return logs[t] == -kInfinity<Real>; };
    int64_t last = -1;
    for (int64_t t = 0; t < count; ++t) last_reset[t] = last = is_reset(t) ? t : last;
    resets = last >= 0;
    for (int64_t t = count - 1, next = count; t >= 0; --t) {
      next_reset[t] = next;
      if (is_reset(t)) next = t;
    }
  }
};

// What the normaliser's step left for each query, or else the scale and no extra feature.
template <typename Real>
class QueryTerms {
 public:
  QueryTerms(const Sweep& sweep, const HeadId& head_id)
      : factors_(sweep.factors.find<const Real>(head_id)),
        extras_(sweep.extras.find<const Real>(head_id)),
        count_(sweep.queries),
        scale_(static_cast<Real>(sweep.scale)) {}

  Real factor(int64_t query) const {
    return factors_ != nullptr && query < count_ ? factors_[query] : scale_;
  }
  Real extra(int64_t query) const {
    return extras_ != nullptr && query < count_ ? extras_[query] : 0;
  }

 private:
  const Real* factors_;
  const Real* extras_;
  int64_t count_;
  Real scale_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::linear_kernels
