// How a GPU kernel ends the rows of a tangent. With P for the weights, T for the logits' tangents
// and any centre c of a row,
//   residual = sum of P (T - c)
//   out'     = (P (T - c)) V + P V' - residual * out
//   lse'     = c + residual
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/gpu/saved_row.cuh"
#include "attention/tangent/formulas.hpp"

namespace attentile::cuda::tangent_kernels {

// Weights are times two to this power. Those of a long row would be denormal in float16.
template <typename Element>
inline constexpr int kGainExponent = std::is_same_v<Element, Float16> ? 6 : 0;

// A row's sums over this thread's columns.
struct RowSums {
  float weights = 0;
  float residual = 0;
};

struct TangentRow {
  RowSums sums;
  Exponent exponent;
  float centre;
  bool blind;  // it sees no key, or does not exist
};

struct TangentResults {
  Numbers sink_tangents;
  GlobalRows out;
  ResultRows out_tangent;
  Strided<float> lse_tangent;

  TangentResults(const LaunchArguments& primal, const LaunchArguments& tangent)
      : sink_tangents(tangent.modifiers().sinks),
        out(primal.out()),
        out_tangent(tangent.out()),
        lse_tangent(tangent.statistics().lse) {}

  // For a whole warp. Turns `sums` into the result's columns from `first_column` on, moves each
  // centre to its row's mean, and stores that. Returns whether the warp's terms have cancelled.
  template <typename Element, int kColumns>
  ATTENTILE_DEVICE bool finish(Accumulator<kColumns>& sums, TangentRow (&rows)[kThreadRows],
                               const ScoreModifiers& modifiers, const RowSpan& span,
                               int first_column = 0) const {
    Sizes sizes[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      TangentRow& row = rows[r];
      const RowSums sink = sink_terms(row, modifiers, span);
      const float weights = row_total(row.blind ? 0 : row.sums.weights) + sink.weights;
      // The weights add up to the gain, but for a logit that the forward kernel rounded otherwise.
      // If they are lost, as when products overflow, NaN sends the row along the exact route.
      constexpr float kLeastWeights = (1 << kGainExponent<Element>) / 16.0F;
      const float inverse = weights > kLeastWeights ? fast_reciprocal(weights)
                            : row.blind             ? 0
                                                    : NAN;
      const float residual =
          (row_total(row.blind ? 0 : row.sums.residual) + sink.residual) * inverse;
      const int query = span.first + thread_row(r);
      const int first = first_column + thread_first_column();
      sizes[r] = subtract(sums, r, inverse * modifiers.dropout.gain, residual,
                          out.row<Element>(span.item, span.head, query) + first,
                          out.columns - first, row.blind);
      row.centre += residual;
      if (lse_tangent.present() && thread_row(r) < span.count && first == 0) {
        lse_tangent.at(span.item, span.head, query) = row.centre;
        check_finite(out_tangent.alarm, row.centre);
      }
    }
    return cancel(sizes);
  }

 private:
  // The largest magnitudes in a row.
  struct Sizes {
    float subtracted = 0;
    float left = 0;
  };

  ATTENTILE_DEVICE RowSums sink_terms(const TangentRow& row, const ScoreModifiers& modifiers,
                                      const RowSpan& span) const {
    const float sink = sink_of(modifiers, span.item, span.head);
    if (sink == -kInfinity) return {};
    const Numbers& moving = sink_tangents;
    const float tangent =
        moving.present() ? read_number(moving, moving.offset(span.item, span.head, 0)) : 0;
    const float weight = exp2f(fmaf(sink - row.exponent.reference, kLog2E, row.exponent.shift));
    return {weight, weight * (tangent - row.centre)};
  }

  template <typename Element, int kColumns>
  static ATTENTILE_DEVICE Sizes subtract(Accumulator<kColumns>& sums, int r, float factor,
                                         float residual, const Element* out, int columns,
                                         bool blind) {
    struct alignas(2 * sizeof(Element)) Pair {
      Element items[2];
    };
    if (blind) columns = 0;
    Sizes sizes;
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      const Pair pair = column < columns ? *reinterpret_cast<const Pair*>(out + column) : Pair{};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float& sum = sums.at(r, column + i);
        const float term = residual * static_cast<float>(pair.items[i]);
        sum = blind ? 0 : fmaf(sum, factor, -term);
        sizes = {fmaxf(sizes.subtracted, fabsf(term)), fmaxf(sizes.left, fabsf(sum))};
      }
    }
    sizes = {row_maximum(sizes.subtracted), row_maximum(sizes.left)};
    // The exact route sees to such a row, and it must not hide the others.
    return isfinite(sizes.subtracted + sizes.left) ? sizes : Sizes{};
  }

  // Judges the warp's rows by their norm. One at a time, some row of nearly every tile of a trained
  // model would cancel by chance, although its error is no larger than its neighbours'.
  static ATTENTILE_DEVICE bool cancel(const Sizes (&sizes)[kThreadRows]) {
    const auto over_rows = [](float value, auto join) {
#pragma unroll
      for (int lanes = 4; lanes < kWarpThreads; lanes *= 2)
        value = join(value, __shfl_xor_sync(kWholeWarp, value, lanes));
      return value;
    };
    const float unit = fast_reciprocal(over_rows(fmaxf(sizes[0].subtracted, sizes[1].subtracted),
                                                 [](float a, float b) { return fmaxf(a, b); }));
    const auto squares = [&](float a, float b) {
      return over_rows((a * unit) * (a * unit) + (b * unit) * (b * unit),
                       [](float x, float y) { return x + y; });
    };
    constexpr float kLimit = tangent::kMostCancellation * tangent::kMostCancellation;
    return squares(sizes[0].subtracted, sizes[1].subtracted) >
           kLimit * squares(sizes[0].left, sizes[1].left);
  }
};

}  // namespace attentile::cuda::tangent_kernels
