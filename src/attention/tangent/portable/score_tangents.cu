// The matrices that second derivatives are made of. A call has few queries, so a block takes only
// a few tiles of keys, and keeps nothing between them. All five products pass through panels.
#include "attention/tangent/portable/tangent_tile.cuh"

namespace attentile::cuda::tangent_kernels {
namespace {

struct ScoreTangentParameters {
  TangentInputs inputs;
  ScoreOperands<Numbers> scores;
  int64_t first_query;
};

template <typename Element, typename Shape>
class ScoreTangents {
  using Tile = TangentTile<Element, Shape>;
  using Grid = typename Shape::Grid;
  using Derivatives = tangent::ScoreDerivatives<float>;
  using Results = MatrixOf<Grid>[Derivatives::kCount];
  static_assert(Grid::kSlabs == 1 && Grid::kAcross == 1);

 public:
  static constexpr int kThreads = Shape::kThreads;
  using Parameters = ScoreTangentParameters;

  struct Shared {
    typename Shape::template Panels<Element> panels;
    TangentFacts<Element, Shape> rows;
    RowMagnitudes<Element, Shape::kKept> grad_out_magnitudes;
    tangent::RowTerms<float> row_terms[Shape::kKept];
  };

  ATTENTILE_DEVICE ScoreTangents(Shared& shared, const Parameters& parameters)
      : shared_(shared), parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    work_.prepare(0);
    shared_.grad_out_magnitudes.load(work_.grad_out());
    if (threadIdx.x < Shape::kKept) read_row(threadIdx.x);
    work_.first_step(shared_.rows.facts);  // for the keys that the block sees
    const int end = smaller(work_.first_column() + Shape::kFeatures, inputs_.geometry.keys);
    int stage = 0;
#pragma unroll 1
    for (int key = work_.first_column(); key < end; key += Shape::kPassing) {
      const Step step{key / Shape::kPassing, flags_from(key)};
      const typename Tile::Scores tile = work_.scores_at(step);
      Results results;
      if (step.live()) {
        compute(tile, step, stage, results);
      } else {
#pragma unroll
        for (MatrixOf<Grid>& result : results) result.clear();
      }
      write(tile, results);
    }
    wait_for_all_copies();
  }

 private:
  ATTENTILE_DEVICE void read_row(int row) {
    const RowSpan& rows = work_.rows();
    const Numbers& terms = parameters_.scores.row_terms;
    const auto term = [&](int column) {
      if (row >= rows.count) return 0.0F;
      return read_number(terms, terms.offset(rows.item, rows.head, rows.first + row, column));
    };
    shared_.row_terms[row] = {term(0), term(1), term(2)};
    if (const ScoreModifiers& modifiers = inputs_.modifiers; modifiers.dropout_seed != nullptr) {
      shared_.rows.facts[row / kFactQueries].dropout[row % kFactQueries] = attentile::dropout_row(
          *modifiers.dropout_seed, modifiers.first_item + rows.item * modifiers.item_step,
          rows.head, parameters_.first_query + rows.first + row);
    }
  }

  // The same in all threads.
  ATTENTILE_DEVICE int flags_from(int key) const {
    const QueryWork& work = shared_.rows.work;
    const Range<int> keys = work.seen.intersect({key, key + Shape::kPassing});
    if (keys.empty()) return 0;
    return inputs_.geometry.tile_flags(work.rows.item, work.rows.head, work.queries(), keys);
  }

  ATTENTILE_DEVICE void compute(const typename Tile::Scores& tile, Step step, int& stage,
                                Results& results) {
    auto& panels = shared_.panels;
    __syncthreads();  // no warp still reads the last tile's magnitudes
    work_.load_magnitudes(step);
    panels.start(stage, work_.queries(), work_.keys(step));
    ScoreProducts<Grid> products;
    work_.multiply_in_panels(panels, products, true, stage, step,
                             [&] { panels.start(stage, work_.grad_out(), work_.values(step)); });
    work_.complete(products);
    MatrixOf<Grid> gradients;
    MatrixOf<Grid> gradient_tangents;
    panels.multiply(gradients, true, stage, work_.grad_out(), work_.values(step),
                    [&] { panels.start(stage, work_.grad_out(), work_.value_tangents(step)); });
    panels.multiply(gradient_tangents, true, stage, work_.grad_out(), work_.value_tangents(step),
                    [] {});
    restore_magnitudes<Element, Grid>(gradients, shared_.grad_out_magnitudes,
                                      shared_.rows.value_magnitudes);
    restore_magnitudes<Element, Grid>(gradient_tangents, shared_.grad_out_magnitudes,
                                      shared_.rows.value_tangent_magnitudes);

    MatrixOf<Grid> gains;
    MatrixOf<Grid> slopes;
    MatrixOf<Grid> slope_tangents;
    gains.for_each([](float& gain, int, int, int) { gain = 1; });
    slopes = gains;
    slope_tangents.clear();
    work_.weigh(tile, products, [&](int slab, int r, int column, float slope) {
      slopes.at(slab, r, column) = slope;
      slope_tangents.at(slab, r, column) = tangent::cap_slope_tangent(
          products.scores.at(slab, r, column), products.tangents.at(slab, r, column),
          inputs_.modifiers.softcap.inverse);
    });
    tile.drop(gains, inputs_.modifiers.dropout.gain);
    products.scores.for_each([&](float& weight, int slab, int r, int column) {
      const auto at = [&](MatrixOf<Grid>& matrix) { return matrix.at(slab, r, column); };
      const Derivatives found =
          Derivatives::of({weight, at(gains), at(products.tangents), at(gradients),
                           at(gradient_tangents), at(slopes), at(slope_tangents)},
                          shared_.row_terms[Grid::first_row() + slab_row(slab, r)]);
#pragma unroll
      for (int i = 0; i < Derivatives::kCount; ++i)
        results[i].at(slab, r, column) = weight == 0 ? 0 : found.values[i];
    });
  }

  // The results move up in turn, so that the code that stores them is compiled once.
  ATTENTILE_DEVICE void write(const typename Tile::Scores& tile, Results& results) const {
#pragma unroll 1
    for (int index = 0; index < Derivatives::kCount; ++index) {
      const Numbers& target = parameters_.scores.results[index];
      if (target.present()) tile.part_of(target).write(results[0], inputs_.alarm);
#pragma unroll
      for (int i = 1; i < Derivatives::kCount; ++i) results[i - 1] = results[i];
    }
  }

  Shared& shared_;
  const Parameters& parameters_;
  const TangentInputs& inputs_ = parameters_.inputs;
  Tile work_{inputs_, shared_.rows};
};

}  // namespace
}  // namespace attentile::cuda::tangent_kernels

namespace attentile::cuda::portable {

// Each product waits for its panels, so a second block must fill the gaps.
template <typename Element, typename Shape>
inline constexpr int kResidentBlocksOf<tangent_kernels::ScoreTangents<Element, Shape>> = 2;

}  // namespace attentile::cuda::portable

namespace attentile::cuda::tangent_kernels {

void launch_score_tangents(const Launch& launch) {
  const ScoreTangentParameters parameters{TangentInputs(launch), launch.scores, launch.first_query};
  launch_listed<ScoreTangents, portable_tiles::kScoreTangents>(launch.primal, launch.tiles.tiles,
                                                               launch.tiles.blocks(), parameters);
}

}  // namespace attentile::cuda::tangent_kernels
