// The weights themselves, from the statistics that the forward kernel saved. The forward pass
// writes them out. The backward pass, if they have a gradient, dots each row with it and adds that
// to the row's delta.
#include "attention/portable/dispatch.hpp"
#include "attention/portable/query_tile.cuh"

namespace attentile::cuda::portable {
namespace {

struct WeightsParameters {
  Inputs inputs;
  PortableLaunch launch;
  Strided<const float> row_stats;
  Numbers weights;  // absent in the backward pass
};

template <typename Element, typename Shape>
class Weights {
  using Grid = typename Shape::Grid;
  using Facts = QueryFacts<QueryBlock, true>;
  using Tile = ScoreTile<Element, Grid, Facts>;
  static_assert(Grid::kSlabs == 1 && Grid::kAcross == 1);

 public:
  static constexpr int kThreads = Shape::kThreads;
  using Parameters = WeightsParameters;

  struct Shared {
    typename Shape::template Panels<Element> scores;
    Facts facts[QueryTile<Shape>::kFactCount];
    QueryWork work;
    RowMagnitudes<Element, Shape::kKept> query_magnitudes;
    RowMagnitudes<Element, Shape::kPassing> key_magnitudes[2];
  };

  ATTENTILE_DEVICE Weights(Shared& shared, const Parameters& parameters)
      : shared_(shared), parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    const QueryWork work = work_.begin(parameters_.launch);
    const TileRows queries = work.own_rows(inputs_.q);
    shared_.query_magnitudes.load(queries);
    find_key_runs(shared_.facts, inputs_, work.rows);
    read_statistics(work.rows);
    __syncthreads();

    int stage = 0;
    int parity = 0;
    const auto start = [&](Step step) {
      if (!step.live()) return;
      shared_.scores.start(stage, work_.queries(), work_.keys(step));
      shared_.key_magnitudes[parity].load(work_.keys(step));
    };
    Step step = work_.first_step(shared_.facts);
    start(step);
    const bool writes = parameters_.weights.present();
    for (int index = 0; index * Shape::kPassing < inputs_.geometry.keys; ++index) {
      const Tile tile(inputs_, shared_.facts, work_.place({index, step.flags}));
      MatrixOf<Grid> scores;
      if (step.live() && index == step.index) {
        const Step next = work_.next_step();
        parity ^= 1;
        shared_.scores.multiply(scores, true, stage, work_.queries(), work_.keys(step),
                                [&] { start(next); });
        restore_magnitudes<Element, Grid>(scores, shared_.query_magnitudes,
                                          shared_.key_magnitudes[parity ^ 1]);
        tile.make_logits(scores);
        tile.logits_to_weights(scores);
        tile.drop(scores, inputs_.modifiers.dropout.gain);
        if (!writes) add_to_dots(tile, scores);
        step = next;
      } else {
        scores.clear();
      }
      if (writes) tile.part_of(parameters_.weights).write(scores, inputs_.alarm);
    }
    wait_for_all_copies();
    if (!writes) add_dots_to_deltas();
  }

 private:
  ATTENTILE_DEVICE void read_statistics(const RowSpan& rows) {
    const int row = threadIdx.x;
    if (row >= Shape::kKept) return;
    float reference = 0;
    float log_sum = 0;
    if (row < rows.count) {
      reference = parameters_.row_stats.at(rows.item, rows.head, rows.first + row, 0);
      log_sum = parameters_.row_stats.at(rows.item, rows.head, rows.first + row, 1);
    }
    Facts& facts = shared_.facts[row / kFactQueries];
    facts.reference[row % kFactQueries] = reference;
    facts.shift[row % kFactQueries] = log_sum == -kInfinity ? 0 : -log_sum * kLog2E;
    if (log_sum == -kInfinity) facts.key_end[row % kFactQueries] = 0;
  }

  ATTENTILE_DEVICE void add_to_dots(const Tile& tile, MatrixOf<Grid>& weights) {
    tile.part_of(inputs_.grad_weights).read(weights, [](float& weight, float gradient) {
      weight = weight == 0 ? 0 : weight * gradient;
    });
    tile.clear_fixed_rows(weights);
    float sums[kThreadRows] = {};
    weights.for_each([&](float& term, int, int r, int) { sums[r] += term; });
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) dots_[r] += sums[r];
  }

  ATTENTILE_DEVICE void add_dots_to_deltas() const {
    const RowSpan& rows = work_.rows();
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float dot = row_total(dots_[r]);
      const int query = rows.first + Grid::first_row() + slab_row(0, r);
      if (lane_index() % 4 == 0 && query < inputs_.geometry.queries) {
        inputs_.blocks[inputs_.block_number(rows.item, rows.head, query)]
            .delta[query % kFactQueries] += dot;
      }
    }
  }

  Shared& shared_;
  const Parameters& parameters_;
  const Inputs& inputs_ = parameters_.inputs;
  QueryTile<Shape> work_{inputs_, shared_.work};
  float dots_[kThreadRows] = {};
};

}  // namespace

void launch_weights(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  const AttentionOperands<Layout>& layouts = args.problem.layouts;
  const PortableLaunch& launch = *plan.weights;
  const WeightsParameters parameters{{args, plan},
                                     launch,
                                     args.view<const float>(args.data.row_stats, layouts.row_stats),
                                     args.problem.pass == Pass::forward
                                         ? args.numbers(args.data.weights, layouts.weights)
                                         : Numbers{}};
  launch_listed<Weights, portable_tiles::kWeights>(args, launch.tiles, launch.blocks(), parameters);
}

}  // namespace attentile::cuda::portable
