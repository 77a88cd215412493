// The bias's gradient: that of the logits, summed over the axes where the bias broadcasts. A block
// owns one tile of it and visits that tile's terms in a fixed order, so no atomic sum is needed.
// The gradient of ALiBi's slopes is the same sum, with each term times minus its distance. Among
// packed sequences a block has one tile of queries, and leaves its share as a single number.
#include "attention/gpu/packed_rows.hpp"
#include "attention/portable/dispatch.hpp"
#include "attention/portable/live_steps.cuh"
#include "attention/portable/score_tile.cuh"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda::portable {
namespace {

// A float32 tile for each block, for the sums that are not final.
struct PartialSums {
  float* data;  // null if there are none
  int rows;
  int columns;
  bool started;  // by an earlier slice of the batch

  ATTENTILE_DEVICE float* of_block(int64_t block) const { return data + block * rows * columns; }
};

struct BiasGradientParameters {
  Inputs inputs;
  ScoreTiles owned;
  ScoreTiles summed;
  int parts;
  Numbers gradient;
  PartialSums sums;
};

// Weights wait for the second product in the inputs' precision, which halves their registers.
template <typename Element, typename Grid>
struct KeptWeights : WarpFragments<Element, Grid::kSlabs, Grid::kColumns> {
  ATTENTILE_DEVICE explicit KeptWeights(MatrixOf<Grid>& weights)
      : WarpFragments<Element, Grid::kSlabs, Grid::kColumns>(weights, nullptr) {}

  ATTENTILE_DEVICE float at(int slab, int r, int column) const {
    const uint32_t word = this->parts[0][slab].words[column / 8 * 2 + r];
    if constexpr (std::is_same_v<Element, BFloat16>) {
      return __uint_as_float(column % 2 == 0 ? word << 16 : word & 0xffff0000U);
    }
    return __half2float(__ushort_as_half(word >> column % 2 * 16));
  }
};

template <typename Grid>
struct KeptWeights<float, Grid> : MatrixOf<Grid> {
  ATTENTILE_DEVICE explicit KeptWeights(MatrixOf<Grid>& weights) : MatrixOf<Grid>(weights) {}
};

template <typename Element, typename Shape, bool kOfSlopes>
class LogitGradientSum {
  static constexpr int kQueries = Shape::kKept;
  static constexpr int kKeys = Shape::kPassing;
  using Grid = typename Shape::Grid;
  using Facts = QueryFacts<QueryBlock, true>;
  using Tile = ScoreTile<Element, Grid, Facts>;
  using Scores = MatrixOf<Grid>;
  static constexpr int kValues = sizeof(Scores) / sizeof(float);

  struct TermFacts {
    Facts facts[kQueries / kFactQueries];
    RowMagnitudes<Element, kQueries> query_magnitudes, grad_out_magnitudes;
    RowMagnitudes<Element, kKeys> key_magnitudes, value_magnitudes;
  };

 public:
  static constexpr int kThreads = Shape::kThreads;
  using Parameters = BiasGradientParameters;

  struct Shared {
    typename Shape::template Panels<Element, Shape::kFeatures> panels;
    float4 bias[kValues / 4][kThreads];  // the same for every term; each thread has its own
    TermFacts terms[2];
  };

  ATTENTILE_DEVICE LogitGradientSum(Shared& shared, const Parameters& parameters)
      : shared_(shared),
        parameters_(parameters),
        inputs_(parameters.inputs),
        own_(parameters.owned.at(blockIdx.x / parameters.parts)) {}

  ATTENTILE_DEVICE void run() {
    const int64_t terms = packed() ? follow_tile_map() : parameters_.summed.count();
    const int part = blockIdx.x % parameters_.parts;
    LiveSteps steps(terms * part / parameters_.parts);
    const int end = terms * (part + 1) / parameters_.parts;
    const auto next_place = [&] {
      return place_of(steps.next(end, [&](int index) { return flags_of(index); }));
    };

    TilePlace place = next_place();
    if (place.flags != 0) {
      start_term(place, 0);
      if constexpr (!kOfSlopes) keep_bias();
    }
    sum_.clear();
    for (int parity = 0; place.flags != 0; parity ^= 1) {
      const TilePlace next = next_place();
      add_term(place, next, parity);
      place = next;
    }
    if (packed()) {
      store_share();
    } else if (parameters_.sums.data != nullptr) {
      store_partial_sum();
    } else {
      own_tile().part_of(parameters_.gradient).write(sum_, inputs_.alarm);
    }
  }

 private:
  ATTENTILE_DEVICE bool packed() const { return kOfSlopes && inputs_.query_owners.present(); }

  // Returns the number of the sequence's tiles of keys.
  ATTENTILE_DEVICE int follow_tile_map() {
    const RowSpan rows = inputs_.query_owners.rows_from(own_.heads, own_.queries * kQueries);
    own_.items = rows.item;
    own_.queries = rows.first / kQueries;
    return rows.count > 0 ? ceil_div(inputs_.geometry.key_tokens(rows.item).size(), int{kKeys}) : 0;
  }

  ATTENTILE_DEVICE TilePlace place_of(Step step) const {
    const ScoreTiles term = parameters_.summed.at(step.index);
    return {own_.items + term.items, own_.heads + term.heads,
            (own_.queries + term.queries) * kQueries, (own_.keys + term.keys) * kKeys, step.flags};
  }

  ATTENTILE_DEVICE Tile own_tile() const {
    return {inputs_,
            shared_.terms[0].facts,
            {own_.items, own_.heads, own_.queries * kQueries, own_.keys * kKeys, 0}};
  }

  ATTENTILE_DEVICE int flags_of(int index) const {
    const Geometry& geometry = inputs_.geometry;
    const TilePlace at = place_of({index, 0});
    const QueryBlock* const blocks =
        inputs_.blocks + inputs_.block_number(at.item, at.head, at.first_query);
    const Range<int> seen = blocks[0]
                                .seen.bounding_range(blocks[kQueries / kFactQueries - 1].seen)
                                .intersect({at.first_key, at.first_key + kKeys});
    if (seen.empty()) return 0;
    return geometry.tile_flags(
        at.item, at.head, {at.first_query, smaller(at.first_query + kQueries, geometry.queries)},
        seen);
  }

  ATTENTILE_DEVICE TileRows query_rows(const OperandTensor& tensor, const TilePlace& at) const {
    return {inputs_.query_rows(tensor, at.item, at.head),
            at.first_query,
            {0, inputs_.geometry.query_tokens(at.item).size()}};
  }

  // Each product depends on its own two rows alone, so garbage in a hidden one does no harm.
  ATTENTILE_DEVICE TileRows keys(const TilePlace& at) const {
    return {inputs_.keys(at.item, at.head), at.first_key, all_keys(at)};
  }
  ATTENTILE_DEVICE TileRows values(const TilePlace& at) const {
    return {inputs_.values(at.item, at.head), at.first_key, all_keys(at)};
  }

  ATTENTILE_DEVICE Range<int> all_keys(const TilePlace& at) const {
    return {0, inputs_.geometry.key_tokens(at.item).size()};
  }

  ATTENTILE_DEVICE void start_term(const TilePlace& at, int parity) {
    shared_.panels.start(stage_, query_rows(inputs_.q, at), keys(at));
    TermFacts& term = shared_.terms[parity];
    load_query_blocks(term.facts, inputs_, {at.item, at.head, at.first_query, kQueries},
                      inputs_.block_number(at.item, at.head, at.first_query));
    term.query_magnitudes.load(query_rows(inputs_.q, at));
    term.grad_out_magnitudes.load(query_rows(inputs_.grad_out, at));
    term.key_magnitudes.load(keys(at));
    term.value_magnitudes.load(values(at));
  }

  ATTENTILE_DEVICE void keep_bias() {
    Scores bias;
    own_tile().part_of(inputs_.modifiers.bias).read(bias, [](float& value, float number) {
      value = number;
    });
#pragma unroll
    for (int i = 0; i < kValues / 4; ++i) {
      const float* const four = four_of(bias, i);
      shared_.bias[i][threadIdx.x] = {four[0], four[1], four[2], four[3]};
    }
  }

  ATTENTILE_DEVICE void add_kept_bias(Scores& logits) const {
#pragma unroll
    for (int i = 0; i < kValues / 4; ++i) {
      const float4 bias = shared_.bias[i][threadIdx.x];
      const float terms[] = {bias.x, bias.y, bias.z, bias.w};
      float* const four = four_of(logits, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) four[j] = Bias{terms[j]}.apply(four[j]);
    }
  }

  static ATTENTILE_DEVICE float* four_of(Scores& scores, int i) {
    constexpr int kPerSlab = Grid::kColumns / 8;
    return scores.slabs[i / kPerSlab].values + i % kPerSlab * 4;
  }

  ATTENTILE_DEVICE void add_term(const TilePlace& at, const TilePlace& next, int parity) {
    const TermFacts& term = shared_.terms[parity];
    const Tile tile(inputs_, term.facts, at);
    Scores scores;
    shared_.panels.multiply(scores, true, stage_, query_rows(inputs_.q, at), keys(at), [&] {
      shared_.panels.start(stage_, query_rows(inputs_.grad_out, at), values(at));
    });
    restore_magnitudes<Element, Grid>(scores, term.query_magnitudes, term.key_magnitudes);
    if constexpr (kOfSlopes) {
      tile.make_logits(scores);
    } else {
      tile.make_logits(
          scores, [](int, int, int, float) {}, [&] { add_kept_bias(scores); });
    }
    tile.logits_to_weights(scores);
    KeptWeights<Element, Grid> weights(scores);

    Scores gradients;
    shared_.panels.multiply(gradients, true, stage_, query_rows(inputs_.grad_out, at), values(at),
                            [&] {
                              if (next.flags != 0) start_term(next, parity ^ 1);
                            });
    restore_magnitudes<Element, Grid>(gradients, term.grad_out_magnitudes, term.value_magnitudes);
    tile.centre_gradients(gradients);
    if constexpr (kOfSlopes) {
      tile.for_each_distance(gradients, [](float& gradient, float distance) {
        gradient *= Alibi::slope_derivative(distance);
      });
    }
    sum_.for_each([&](float& sum, int slab, int r, int column) {
      const float weight = weights.at(slab, r, column);
      if (weight != 0) sum = fmaf(weight, gradients.at(slab, r, column), sum);
    });
  }

  ATTENTILE_DEVICE void store_partial_sum() {
    const PartialSums& sums = parameters_.sums;
    float* const tile = sums.of_block(blockIdx.x);
    sum_.for_each([&](float& value, int slab, int r, int own_column) {
      const int row = Grid::first_row() + slab_row(slab, r);
      const int column = Grid::first_column() + thread_first_column() + own_column;
      float* const sum = tile + row * sums.columns + column;
      if (row < sums.rows && column < sums.columns) *sum = sums.started ? *sum + value : value;
    });
  }

  ATTENTILE_DEVICE void store_share() {
    double share = 0;
    sum_.for_each([&](float& value, int, int, int) { share += value; });
    share = block_prefix<kThreads / kWarpThreads>(share).total;
    if (threadIdx.x == 0) reinterpret_cast<double*>(parameters_.sums.data)[blockIdx.x] = share;
  }

  Shared& shared_;
  const Parameters& parameters_;
  const Inputs& inputs_;
  ScoreTiles own_;
  int stage_ = 0;
  Scores sum_;
};

template <typename Element, typename Shape>
using BiasGradient = LogitGradientSum<Element, Shape, false>;
template <typename Element, typename Shape>
using SlopeGradient = LogitGradientSum<Element, Shape, true>;

constexpr int kTotalThreads = 128;

// A block for each owned tile and a thread for each of its columns: adds up the parts, and the rows
// or columns if the bias has only one.
__global__ void __launch_bounds__(kTotalThreads)
    attention_bias_gradient_total(const __grid_constant__ BiasGradientParameters parameters) {
  const Geometry& geometry = parameters.inputs.geometry;
  const PartialSums& sums = parameters.sums;
  const Numbers& gradient = parameters.gradient;
  const ScoreTiles own = parameters.owned.at(blockIdx.x);
  const int first_query = own.queries * sums.rows;
  const int column = threadIdx.x;
  const int key = own.keys * sums.columns + column;
  const bool exists = column < sums.columns && key < geometry.keys;
  const int rows = smaller(sums.rows, geometry.queries - first_query);
  const int rows_per_result = gradient.strides.row == 0 ? rows : 1;
  for (int first = 0; first < rows; first += rows_per_result) {
    double total = 0;
    for (int part = 0; exists && part < parameters.parts; ++part) {
      const float* const terms = sums.of_block(int64_t{blockIdx.x} * parameters.parts + part) +
                                 first * sums.columns + column;
#pragma unroll 8
      for (int row = 0; row < rows_per_result; ++row) total += terms[row * sums.columns];
    }
    if (gradient.column == 0) total = block_prefix<kTotalThreads / kWarpThreads>(total).total;
    if (gradient.column == 0 ? column == 0 : exists) {
      write_number(gradient, gradient.offset(own.items, own.heads, first_query + first, key),
                   static_cast<float>(total));
      check_finite(parameters.inputs.alarm, static_cast<float>(total));
    }
  }
}

// Where a slice stands among those that add to the same part of the gradient.
struct SliceRole {
  int64_t part = 0;
  bool first = true;
  bool last = true;

  SliceRole(const LaunchArguments& args, const Layout& gradient) {
    int64_t rest = args.index;
    for (int axis = args.outer.axes - 1; axis >= 0; --axis) {
      const int64_t size = args.outer.sizes[axis];
      const int64_t place = rest % size;
      rest /= size;
      if (gradient.batch[axis] != 0) {
        part = part * size + place;
      } else {
        first &= place == 0;
        last &= place == size - 1;
      }
    }
  }
};

template <template <typename, typename> class Block>
void launch_sum(const LaunchArguments& args, const PortableAttentionPlan& plan,
                const PortableBiasGradientLaunch& launch, void* data, const Layout& layout) {
  const AttentionProblem& problem = args.problem;
  const PortableTiles& tiles = portable_tiles::kBiasGradient[launch.tiles];
  const auto queries = static_cast<int>(problem.queries);
  const auto keys = static_cast<int>(problem.keys);
  const SliceRole role(args, layout);
  PartialSums sums{nullptr, smaller(tiles.kept, queries), smaller(tiles.passing, keys),
                   !role.first};
  if (launch.sums_offset) {
    sums.data = args.scratch<float>(*launch.sums_offset) +
                role.part * launch.blocks() * sums.rows * sums.columns;
  }
  const Numbers gradient = args.numbers(data, layout);
  const BiasGradientParameters parameters{{args, plan}, launch.owned, launch.summed,
                                          launch.parts, gradient,     sums};
  launch_listed<Block, portable_tiles::kBiasGradient>(args, launch.tiles, launch.blocks(),
                                                      parameters);
  if (args.tile_map != nullptr) {
    launch_slope_totals({*args.tile_map, args.items(), args.query_heads(),
                         reinterpret_cast<const double*>(sums.data), kPackedTileRows / tiles.kept,
                         gradient, args.alarm()},
                        args.stream);
  } else if (launch.sums_offset && role.last) {
    launch_kernel<attention_bias_gradient_total>(launch.owned.count(), kTotalThreads, args.stream,
                                                 parameters);
  }
}

}  // namespace

void launch_bias_gradient(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  launch_sum<BiasGradient>(args, plan, *plan.bias_gradient, args.data.grad_bias,
                           args.problem.layouts.grad_bias);
}

void launch_slope_gradient(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  launch_sum<SlopeGradient>(args, plan, *plan.slope_gradient, args.data.grad_alibi_slopes,
                            args.problem.layouts.grad_alibi_slopes);
}

}  // namespace attentile::cuda::portable
