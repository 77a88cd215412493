// The recurrence itself, token by token, on a panel of a state that stays in the first-level cache.
//
// The columns of a state evolve apart from each other. A token costs four operations and a store
// for each of its elements, whatever its decays are, and no term is ever hidden by a zero.
#pragma once

#include <cstdint>

#include "base/cpu/simd/vector.hpp"
#include "delta/cpu/lookahead.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

#if defined(__aarch64__)
inline constexpr int kPanelVectors = 4;
#else
inline constexpr int kPanelVectors = 2;
#endif

template <typename Real>
struct Rows {
  Real* data;
  int64_t pitch;

  Real* operator[](int64_t row) const { return data + row * pitch; }
  Rows from(int64_t row, int64_t column) const { return {data + row * pitch + column, pitch}; }
};

// What some consecutive tokens do to every column of a state. Rows are padded to whole vectors.
template <typename Real>
struct Chunk {
  int64_t tokens;
  int64_t features;
  Rows<Real> q;
  Rows<Real> k;
  Rows<Real> decay;      // the factors, with a negative zero for a reset
  Rows<Real> decayed_k;  // their products with k
  const Real* beta;
  const Real* zeros;
  const Real* ones;
  uint32_t reset_tokens;  // a bit for each token that resets any row

  bool resets(int64_t token) const { return (reset_tokens >> token & 1) != 0; }
};

// Zero where `decay` marks a reset, whatever `value` holds there.
template <typename V>
ATTENTILE_INLINE V unless_reset(V decay, V value) {
  return bits_of(decay) == bits_of(-V{}) ? V{} : value;
}

// A row of a panel, in registers.
template <typename Real, int kVectors>
struct PanelRow {
  Vector<Real> vectors[kVectors] = {};

  PanelRow() = default;
  ATTENTILE_INLINE explicit PanelRow(const Real* source) {
    ATTENTILE_UNROLL
    for (int at = 0; at < kVectors; ++at) vectors[at] = load(source + at * kLanes<Real>);
  }

  ATTENTILE_INLINE void write(Real* target) const {
    ATTENTILE_UNROLL
    for (int at = 0; at < kVectors; ++at) store(target + at * kLanes<Real>, vectors[at]);
  }

  ATTENTILE_INLINE PanelRow times(Real factor) const {
    PanelRow product;
    ATTENTILE_UNROLL
    for (int at = 0; at < kVectors; ++at) product.vectors[at] = vectors[at] * factor;
    return product;
  }

  ATTENTILE_INLINE void add(Real factor, const PanelRow& other) {
    ATTENTILE_UNROLL
    for (int at = 0; at < kVectors; ++at) {
      vectors[at] = multiply_add(splat(factor), other.vectors[at], vectors[at]);
    }
  }
};

template <typename Real>
void clear_reset_rows(Rows<Real> state, int64_t rows, int64_t columns, const Real* decay) {
  for (int64_t row = 0; row < rows; ++row) {
    if (decay[row] == 0 && __builtin_signbit(decay[row]) != 0) fill_zeros(state[row], columns);
  }
}

// What the state, once decayed, holds for a key.
template <int kVectors, typename Real>
ATTENTILE_INLINE PanelRow<Real, kVectors> predict(Rows<Real> state, int64_t rows,
                                                  const Real* decayed_k) {
  PanelRow<Real, kVectors> sum;
  for (int64_t row = 0; row < rows; ++row) sum.add(decayed_k[row], decltype(sum)(state[row]));
  return sum;
}

// Turns the token's row of `values` from v into its error, v - predicted, and returns the update.
template <int kVectors, typename Real>
ATTENTILE_INLINE PanelRow<Real, kVectors> correct(Real* values, Real beta,
                                                  const PanelRow<Real, kVectors>& predicted) {
  PanelRow<Real, kVectors> error(values);
  error.add(-1, predicted);
  error.write(values);
  return error.times(beta);
}

// Applies one token to the state, and calls visit(row index, row) with each new row.
template <int kVectors, typename Real, typename Visit>
ATTENTILE_INLINE void advance(const Chunk<Real>& chunk, int64_t token, Rows<Real> before,
                              Rows<Real> after, const PanelRow<Real, kVectors>& update,
                              const Visit& visit) {
  const Real* const k = chunk.k[token];
  const Real* const decay = chunk.decay[token];
  const int64_t rows = chunk.features;
  for (int64_t row = 0; row < rows; ++row) {
    PanelRow<Real, kVectors> next = update.times(k[row]);
    next.add(decay[row], PanelRow<Real, kVectors>(before[row]));
    next.write(after[row]);
    visit(row, next);
  }
}

// Takes a panel through a chunk. Each pass over it also predicts the next token's value.
template <int kVectors, bool kCorrects, bool kEmits, typename Real>
[[gnu::noinline]] void sweep_panel(const Chunk<Real>& chunk, Real* panel, Rows<Real> values,
                                   Rows<Real> out, Lookahead& ahead) {
  using Row = PanelRow<Real, kVectors>;
  const Rows<Real> state{panel, kVectors * kLanes<Real>};
  Row predicted;
  for (int64_t token = 0; token < chunk.tokens; ++token) {
    ahead.fetch_next();
    const bool resets = chunk.resets(token);
    if (resets) clear_reset_rows(state, chunk.features, state.pitch, chunk.decay[token]);
    if (kCorrects && (resets || token == 0)) {
      predicted = predict<kVectors>(state, chunk.features, chunk.decayed_k[token]);
    }
    const Row update =
        kCorrects ? correct(values[token], chunk.beta[token], predicted) : Row(values[token]);
    const Real* const q = chunk.q[token];
    const Real* const next_k = token + 1 < chunk.tokens ? chunk.decayed_k[token + 1] : chunk.zeros;
    Row result;
    predicted = Row();
    advance(chunk, token, state, state, update, [&](int64_t row, const Row& next) {
      if constexpr (kEmits) result.add(q[row], next);
      if constexpr (kCorrects) predicted.add(next_k[row], next);
    });
    if constexpr (kEmits) result.write(out[token]);
  }
}

// A chunk of one token that resets nothing, on states that lie anywhere and may be the same.
template <int kVectors, typename Real>
[[gnu::noinline]] void step_panel(const Chunk<Real>& chunk, Rows<Real> before, Rows<Real> after,
                                  Real* values, Real* out) {
  using Row = PanelRow<Real, kVectors>;
  const Row update =
      correct(values, chunk.beta[0], predict<kVectors>(before, chunk.features, chunk.decayed_k[0]));
  const Real* const q = chunk.q[0];
  Row result;
  advance(chunk, 0, before, after, update,
          [&](int64_t row, const Row& next) { result.add(q[row], next); });
  result.write(out);
}

// Takes a panel of the state's gradient from the end of a chunk to its start, and finds the
// gradient of each token's update. One pass undoes a token and adds the earlier one's result.
template <int kVectors, bool kCorrects, typename Real>
[[gnu::noinline]] void sweep_panel_back(const Chunk<Real>& chunk, Real* panel, Rows<Real> grad_out,
                                        Rows<Real> grad_updates, Lookahead& ahead) {
  using Row = PanelRow<Real, kVectors>;
  const Rows<Real> gradient{panel, kVectors * kLanes<Real>};
  const int64_t rows = chunk.features;
  const Real* decay = chunk.ones;
  const Real* decayed_k = chunk.zeros;
  Row grad_predicted;
  const auto pass = [&](const Real* q, const Real* k, const Row& given) {
    Row sum;
    for (int64_t row = 0; row < rows; ++row) {
      Row next = given.times(q[row]);
      if constexpr (kCorrects) next.add(decayed_k[row], grad_predicted);
      next.add(decay[row], Row(gradient[row]));
      next.write(gradient[row]);
      sum.add(k[row], next);
    }
    return sum;
  };
  for (int64_t token = chunk.tokens - 1; token >= 0; --token) {
    ahead.fetch_next();
    const Row grad_update = pass(chunk.q[token], chunk.k[token], Row(grad_out[token]));
    grad_update.write(grad_updates[token]);
    decay = chunk.decay[token];
    decayed_k = chunk.decayed_k[token];
    if constexpr (kCorrects) grad_predicted = grad_update.times(-chunk.beta[token]);
    if (token > 0 && !chunk.resets(token)) continue;
    pass(chunk.zeros, chunk.zeros, Row());
    if (chunk.resets(token)) clear_reset_rows(gradient, rows, gradient.pitch, decay);
    decay = chunk.ones;
    decayed_k = chunk.zeros;
    grad_predicted = Row();
  }
}

// Calls visit.operator()<kVectors>(column) for panels that cover the columns: as many of kWidest
// vectors as fit, and then narrower ones.
template <typename Real, int kWidest = kPanelVectors, typename Visit>
ATTENTILE_INLINE void for_each_panel(int64_t columns, const Visit& visit, int64_t column = 0) {
  constexpr int64_t kWidth = kWidest * kLanes<Real>;
  for (; column + kWidth - kLanes<Real> < columns; column += kWidth) {
    visit.template operator()<kWidest>(column);
  }
  if constexpr (kWidest > 1) for_each_panel<Real, kWidest / 2>(columns, visit, column);
}

// A state in scratch memory. Its panels lie one after another, so each is contiguous.
template <typename Real>
struct PanelState {
  Real* data;
  int64_t rows;  // with the padding, which holds zeros
  int64_t columns;

  Real* panel(int64_t column) const { return data + column * rows; }

  // What the decays of each row have been rounded by so far.
  Real* decay_errors() const { return panel(round_up(columns, kLanes<Real>)); }
  int64_t elements() const { return decay_errors() + rows - data; }

  // Calls visit(column, the rows of that column) for each vector of columns.
  template <typename Visit>
  ATTENTILE_INLINE void for_each_vector(const Visit& visit) const {
    const int64_t padded = round_up(columns, kLanes<Real>);
    for (int64_t first = 0, width = kPanelVectors * kLanes<Real>; first < padded; first += width) {
      while (first + width > padded) width /= 2;
      for (int64_t at = 0; at < width; at += kLanes<Real>) {
        visit(first + at, Rows<Real>{panel(first) + at, width});
      }
    }
  }
};

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
