// The portable kernel for the tangents of `out` and `lse`. As in the forward kernel, the keys' and
// the values' buffers are each refilled while the other is in use.
#pragma once

#include "attention/tangent/gpu/row_tangents.cuh"
#include "attention/tangent/portable/products.cuh"

namespace attentile::cuda::tangent_kernels {

struct TangentParameters {
  TangentInputs inputs;
  TangentResults results;
};

template <typename Element, typename Shape>
class Tangent {
  using Tile = TangentTile<Element, Shape>;
  using Grid = typename Shape::Grid;
  static constexpr int kSlabs = Grid::kSlabs;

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
    folded_ = work_.prepare(kGainExponent<Element>);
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
      store_rows<Element>(parameters_.results.out_tangent, span_of(slab), sums_.slabs[slab], {1, 1},
                          work_.first_column());
    }
  }

 private:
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

  // Returns whether the warp's rows have been given new centres, which happens only if `recentres`.
  ATTENTILE_DEVICE bool finish_rows(int slab, bool recentres) {
    TangentRow rows[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int entry = entry_of(slab, r);
      rows[r] = {row_sums_[slab][r],
                 {facts().reference[entry], facts().shift[entry]},
                 shared_.centres[row_of(slab, r)],
                 facts().key_end[entry] <= facts().key_begin[entry]};
    }
    const bool cancelled = parameters_.results.finish<Element>(
        sums_.slabs[slab], rows, inputs_.modifiers, span_of(slab), work_.first_column());
    if (!cancelled || !recentres) return false;
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) shared_.centres[row_of(slab, r)] = rows[r].centre;
    return true;
  }

  ATTENTILE_DEVICE RowSpan span_of(int slab) const {
    return slab_span(work_.rows(), Grid::first_row() + slab * kSlabRows);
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
  const TangentParameters parameters{TangentInputs(launch), {launch.primal, launch.tangent}};
  launch_listed<Tangent, portable_tiles::kTangent, kProducts>(launch.primal, launch.tiles.tiles,
                                                              launch.tiles.blocks(), parameters);
}

}  // namespace attentile::cuda::tangent_kernels
