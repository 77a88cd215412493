// The tangents of `out` and `lse`. With P for the weights, T for the logits' tangents and any
// centre c of a row,
//   residual = sum of P (T - c)
//   out'     = (P (T - c)) V + P V' - residual * out
//   lse'     = c + residual
// As in the forward kernel, the keys' and the values' buffers are each refilled while the other is
// in use.
#pragma once

#include "attention/tangent/portable/products.cuh"

namespace attentile::cuda::tangent_kernels {

struct TangentParameters {
  TangentInputs inputs;
  Numbers sink_tangents;
  GlobalRows out;
  ResultRows out_tangent;
  Strided<float> lse_tangent;
};

template <typename Element, typename Shape>
class Tangent {
  using Tile = TangentTile<Element, Shape>;
  using Grid = typename Shape::Grid;
  static constexpr int kSlabs = Grid::kSlabs;
  // The weights of a long row would be denormal in float16.
  static constexpr int kGainExponent = std::is_same_v<Element, Float16> ? 6 : 0;

 public:
  static constexpr int kThreads = Shape::kThreads;
  using Parameters = TangentParameters;

  struct Shared {
    std::conditional_t<Shape::kWide, typename Shape::template Panels<Element>,
                       ResidentScores<Element, Shape>>
        scores;
    ValueTiles<Element, Shape> tiles;
    TangentFacts<Element, Shape> rows;
    float centres[Shape::kKept];
  };

  ATTENTILE_DEVICE Tangent(Shared& shared, const Parameters& parameters)
      : shared_(shared), parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    if (threadIdx.x < Shape::kKept) shared_.centres[threadIdx.x] = 0;
    folded_ = work_.prepare(kGainExponent);
    if constexpr (!Shape::kWide) {
      shared_.scores.queries.template load<kThreads>(work_.queries());
      shared_.scores.query_tangents.template load<kThreads>(work_.query_tangents());
    }
#pragma unroll 1
    for (bool first = true;; first = false) {
      sweep();
      bool recentred = false;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) recentred |= finish_rows(slab, first);
      if (!__syncthreads_or(recentred)) break;
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      store_rows<Element>(parameters_.out_tangent,
                          slab_span(work_.rows(), Grid::first_row() + slab * kSlabRows),
                          sums_.slabs[slab], {1, 1}, work_.first_column());
    }
  }

 private:
  struct RowSums {
    float weights = 0;  // over this thread's columns
    float residual = 0;
  };

  ATTENTILE_DEVICE void sweep() {
    sums_.clear();
#pragma unroll
    for (int i = 0; i < kSlabs * kThreadRows; ++i) row_sums_[i / kThreadRows][i % kThreadRows] = {};
    int stage = 0;
    Step step = work_.first_step(shared_.rows.facts);
    if (step.live()) load_keys(stage, step);
    while (step.live()) {
      const bool needed = work_.scores_at(step).sees_any();
      ScoreProducts<Grid> products;
      multiply(products, needed, stage, step);
      const Step next = work_.next_step();
      wait_for_block_copies();
      if (next.live()) load_keys(stage, next);
      if (needed) add_tile(work_.scores_at(step), products);
      step = next;
    }
    wait_for_all_copies();
  }

  ATTENTILE_DEVICE void load_keys(int stage, Step step) {
    if constexpr (Shape::kWide) {
      shared_.scores.start(stage, work_.queries(), work_.keys(step));
    } else {
      shared_.scores.keys.template load<kThreads>(work_.keys(step));
      shared_.scores.key_tangents.template load<kThreads>(work_.key_tangents(step));
    }
  }

  ATTENTILE_DEVICE void multiply(ScoreProducts<Grid>& products, bool needed, int& stage,
                                 Step step) {
    const auto load_values = [&] {
      shared_.tiles.values.template load<kThreads>(work_.values(step), work_.first_column());
      shared_.tiles.value_tangents.template load<kThreads>(work_.value_tangents(step),
                                                           work_.first_column());
      work_.load_magnitudes(step);
    };
    if constexpr (Shape::kWide) {
      work_.multiply_in_panels(shared_.scores, products, needed, stage, step, load_values);
    } else {
      wait_for_block_copies();
      load_values();
      if (needed) return shared_.scores.multiply(products, inputs_.q.columns);
      // Left unset, they would hold their registers all the way round the loop.
      products.scores.clear();
      products.tangents.clear();
      products.more.clear();
    }
  }

  ATTENTILE_DEVICE void add_tile(const typename Tile::Scores& tile, ScoreProducts<Grid>& products) {
    MatrixOf<Grid>& weights = products.scores;
    work_.complete(products);
    if constexpr (Shape::kGeneral) {
      work_.weigh(tile, products, [](int, int, int, float) {});
    } else {
      weigh_plainly(tile, weights);
    }
    const float scale = Shape::kGeneral ? 1 : inputs_.modifiers.scale;
    products.tangents.for_each([&](float& tangent, int slab, int r, int column) {
      const float weight = weights.at(slab, r, column);
      const float term = weight * fmaf(tangent, scale, -shared_.centres[row_of(slab, r)]);
      // The tangent of a bias may be anything where that hides a key.
      tangent = Shape::kGeneral && weight == 0 ? 0 : term;
      row_sums_[slab][r].weights += weight;
      row_sums_[slab][r].residual += tangent;
    });
    tile.drop(weights, 1);
    tile.drop(products.tangents, 1);
    shared_.tiles.add_to(sums_, products.tangents, weights, shared_.rows,
                         inputs_.v.columns - work_.first_column());
  }

  // One multiply-add and one exponential for each score, unless a reference is large.
  ATTENTILE_DEVICE void weigh_plainly(const typename Tile::Scores& tile, MatrixOf<Grid>& scores) {
    tile.hide(scores);
    float gain = inputs_.modifiers.scale * kLog2E;
    if (kIsSplit<Element> || !folded_) {
      scores.for_each([&](float& score, int slab, int r, int) {
        score = __fmul_rn(score, inputs_.modifiers.scale) - facts().reference[entry_of(slab, r)];
      });
      gain = kLog2E;
    }
    scores.for_each([&](float& score, int slab, int r, int) {
      score = fast_exp2(fmaf(score, gain, facts().shift[entry_of(slab, r)]));
    });
  }

  // Turns the sums into the result. If `recentres`, a row whose terms cancel is given its mean as
  // its centre, and the return value says whether this thread has such a row.
  ATTENTILE_DEVICE bool finish_rows(int slab, bool recentres) {
    bool recentred = false;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = row_of(slab, r);
      const int entry = entry_of(slab, r);
      const bool blind = facts().key_end[entry] <= facts().key_begin[entry];
      const float centre = shared_.centres[row];
      const RowSums sink = sink_terms(entry, centre);
      const float weights = row_total(row_sums_[slab][r].weights) + sink.weights;
      const float of_keys = row_total(row_sums_[slab][r].residual);
      // The weights add up to the gain, but for a logit that the forward kernel rounded otherwise.
      // If they are lost, as when products overflow, NaN sends the row along the exact route.
      constexpr float kLeastWeights = (1 << kGainExponent) / 16.0F;
      const float inverse = weights > kLeastWeights ? 1 / weights : blind ? 0 : NAN;
      const float residual = ((blind ? 0 : of_keys) + sink.residual) * inverse;
      const bool cancels = subtract_out(slab, r, blind, inverse, residual) && recentres;
      if (lane_index() % 4 == 0) {
        if (cancels) shared_.centres[row] = residual;
        store_lse(row, centre + residual);
      }
      recentred |= cancels;
    }
    return recentred;
  }

  ATTENTILE_DEVICE RowSums sink_terms(int entry, float centre) const {
    const RowSpan& rows = work_.rows();
    const float sink = sink_of(inputs_.modifiers, rows.item, rows.head);
    if (sink == -kInfinity) return {};
    const Numbers& moving = parameters_.sink_tangents;
    const float tangent =
        moving.present() ? read_number(moving, moving.offset(rows.item, rows.head, 0)) : 0;
    const float weight = exp2f(fmaf(sink - facts().reference[entry], kLog2E, facts().shift[entry]));
    return {weight, weight * (tangent - centre)};
  }

  // Returns whether the subtraction cancelled.
  ATTENTILE_DEVICE bool subtract_out(int slab, int r, bool blind, float inverse, float residual) {
    struct alignas(2 * sizeof(Element)) Pair {
      Element items[2];
    };
    const RowSpan& rows = work_.rows();
    const int first = work_.first_column() + thread_first_column();
    const auto* const out = reinterpret_cast<const Pair*>(
        parameters_.out.row<Element>(rows.item, rows.head, rows.first + row_of(slab, r)) + first);
    const int columns = blind ? 0 : parameters_.out.columns - first;
    const float factor = inverse * inputs_.modifiers.dropout.gain;
    float subtracted = 0;
    float left = 0;
#pragma unroll
    for (int column = 0; column < Shape::kFeatures; column += 8) {
      const Pair pair = column < columns ? out[column / 2] : Pair{};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float& sum = sums_.at(slab, r, column + i);
        const float term = residual * static_cast<float>(pair.items[i]);
        sum = blind ? 0 : fmaf(sum, factor, -term);
        subtracted = fmaxf(subtracted, fabsf(term));
        left = fmaxf(left, fabsf(sum));
      }
    }
    return tangent::cancels(row_maximum(subtracted), row_maximum(left));
  }

  ATTENTILE_DEVICE void store_lse(int row, float tangent) const {
    const RowSpan& rows = work_.rows();
    if (!parameters_.lse_tangent.present() || row >= rows.count || work_.first_column() != 0)
      return;
    parameters_.lse_tangent.at(rows.item, rows.head, rows.first + row) = tangent;
    check_finite(inputs_.alarm, tangent);
  }

  static ATTENTILE_DEVICE int row_of(int slab, int r) {
    return Grid::first_row() + slab_row(slab, r);
  }
  static ATTENTILE_DEVICE int entry_of(int slab, int r) {
    return Grid::first_row() % kFactQueries + slab_row(slab, r);
  }
  ATTENTILE_DEVICE const SavedFacts& facts() const {
    return shared_.rows.facts[Grid::first_row() / kFactQueries];
  }

  Shared& shared_;
  const Parameters& parameters_;
  const TangentInputs& inputs_ = parameters_.inputs;
  Tile work_{inputs_, shared_.rows};
  bool folded_;
  WarpMatrix<kSlabs, Shape::kFeatures> sums_;
  RowSums row_sums_[kSlabs][kThreadRows];
};

template <Products kProducts>
void launch_tangent(const Launch& launch) {
  const LaunchArguments& primal = launch.primal;
  const TangentParameters parameters{TangentInputs(launch), launch.tangent.modifiers().sinks,
                                     primal.out(), launch.tangent.out(),
                                     launch.tangent.statistics().lse};
  launch_listed<Tangent, portable_tiles::kTangent, kProducts>(primal, launch.tiles.tiles,
                                                              launch.tiles.blocks(), parameters);
}

}  // namespace attentile::cuda::tangent_kernels

namespace attentile::cuda::portable {

// One block's products then run while the other takes exponentials or waits for its copies.
template <typename Element, typename Shape>
inline constexpr int kResidentBlocksOf<tangent_kernels::Tangent<Element, Shape>> =
    Shape::kTiles.products() == Products::wgmma && !kIsSplit<Element> && Shape::kFeatures == 64 ? 2
                                                                                                : 1;

}  // namespace attentile::cuda::portable
