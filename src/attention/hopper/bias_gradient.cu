// The bias's gradient: dS = P * (dO V^T - delta), summed over the batch items and heads that share
// the bias. A block owns a tile of it and adds the terms up in registers, in a fixed order.
#include "attention/gpu/kernel_inputs.cuh"
#include "attention/gpu/score_matrix.cuh"
#include "attention/hopper/dispatch.hpp"
#include "attention/hopper/logits.cuh"
#include "attention/hopper/tensor_maps.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper {
namespace {

using hopper_tiles::kGroupRows;
constexpr int kSide = hopper_tiles::kBiasGradientSide;
constexpr int kGroups = kSide / kGroupRows;
using Roles = WarpRoles<kGroups>;
using Grid = WarpGrid<kSide, kSide, Roles::kConsumerWarps, 1>;
using Scores = Accumulator<kSide>;

struct BiasGradientParameters : KernelInputs {
  TensorMaps maps;
  HopperBiasGradientLaunch launch;
  Numbers gradient;

  ATTENTILE_DEVICE const QueryBlock* blocks_of(const Corner& corner) const {
    return blocks + (first_block(corner.item, corner.head) + corner.query / QueryBlock::kQueries);
  }

  // Calls visit(corner, round) for each of this block's tiles. Neighbouring blocks share queries.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_tile(Visit visit) const {
    for (uint32_t round = 0; round * gridDim.x + blockIdx.x < launch.owned.count(); ++round) {
      const ScoreTiles at = launch.owned.at(round * gridDim.x + blockIdx.x);
      visit(Corner{at.items, at.heads, at.queries * kSide, at.keys * kSide}, round);
    }
  }

  // Calls visit(corner, flags) for each of a tile's terms in which a query sees a key.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_term(const Corner& tile, Visit visit) const {
    const Range<int> queries{tile.query, smaller(tile.query + kSide, geometry.queries)};
#pragma unroll 1
    for (int index = tile.head % launch.parts; index < launch.summed.items * launch.summed.heads;
         index += launch.parts) {
      const Corner term{tile.item + index / launch.summed.heads,
                        tile.head / launch.parts + index % launch.summed.heads, tile.query,
                        tile.key};
      const QueryBlock* const own = blocks_of(term);
      const Range<int> keys =
          own[0].seen.bounding_range(own[1].seen).intersect({tile.key, tile.key + kSide});
      const int flags =
          warp_uniform(keys.empty() ? 0 : geometry.tile_flags(term.item, term.head, queries, keys));
      if (flags != 0) visit(term, flags);
    }
  }
};

// Nothing stays in place, so Q, K, dO and V follow each other through one ring.
template <int kFeatures>
struct Shared {
  using Tile = SharedTile<kSide, kFeatures>;
  static constexpr int kStages = 160 * 1024 / sizeof(Tile);

  Tile tiles[kStages];
  BiasTile<kSide, kSide> bias;
  Ring<kStages> ring;
  Ring<1> bias_ring;

  ATTENTILE_DEVICE void init() {
    ring.init(1, Roles::kConsumerWarps);
    bias_ring.init(1, Roles::kConsumerWarps);
  }

  ATTENTILE_DEVICE void load_operands(const BiasGradientParameters& parameters) {
    uint32_t step = 0;
    const auto load = [&](const CUtensorMap& map, const RowSpan& rows) {
      Tile& tile = tiles[ring.acquire(step)];
      if (elect_one()) tile.load(map, rows, ring.expect(step, sizeof(Tile)));
      ++step;
    };
    parameters.for_each_tile([&](const Corner& tile, uint32_t) {
      parameters.for_each_term(tile, [&](const Corner& at, int) {
        load(parameters.maps.q, {at.item, at.head, at.query, kSide});
        load(parameters.maps.k, {at.item, at.head / parameters.heads_per_key_head, at.key, kSide});
        load(parameters.maps.grad_out, {at.item, at.head, at.query, kSide});
        load(parameters.maps.v,
             {at.item, at.head / parameters.heads_per_value_head, at.key, kSide});
      });
    });
  }

  ATTENTILE_DEVICE void load_biases(const BiasGradientParameters& parameters) {
    parameters.for_each_tile([&](const Corner& at, uint32_t round) {
      bias_ring.acquire(round);
      bias.load(parameters.maps.bias, parameters.modifiers,
                {at.item, at.head / parameters.launch.parts, at.query, kSide}, at.key, bias_ring,
                round);
    });
  }
};

template <typename Element, int kFeatures>
ATTENTILE_DEVICE void add_term(Scores& total, Shared<kFeatures>& shared,
                               const BiasGradientParameters& parameters, const Corner& at,
                               int flags, int group, uint32_t round, uint32_t step) {
  const ScoreModifiers& modifiers = parameters.modifiers;
  const auto multiply = [&](Scores& result, uint32_t first) {
    const auto left = shared.tiles[shared.ring.wait(first)].over_columns(group * kGroupRows);
    start_product<Element>(result, Into::overwrite, left,
                           shared.tiles[shared.ring.wait(first + 1)].over_columns());
    result.finish();
    shared.ring.release(first);
    shared.ring.release(first + 1);
  };
  const QueryBlock& block = parameters.blocks_of(at)[group];
  const int row = thread_row(0);
  const RowSpan rows{at.item, at.head, at.query + group * kGroupRows, kGroupRows};
  const float reference[] = {block.reference[row], block.reference[row + 8]};
  const float shift[] = {block.shift[row], block.shift[row + 8]};
  const float delta[] = {block.delta[row], block.delta[row + 8]};

  Scores weights;
  multiply(weights, step);
  weights.for_each([&](float& score, int, int) { score = __fmul_rn(score, modifiers.scale); });
  expose_overflow(weights, modifiers);
  shared.bias_ring.wait(round);
  shared.bias.template add_to<Element, false>(weights, group * kGroupRows, modifiers);
  ShownKeys<kSide> shown;
  const Range<int> visible{block.key_begin[shown.own_row()], block.key_end[shown.own_row()]};
  const bool masked = (flags & kTileMasked) != 0;
  if (__any_sync(kWholeWarp, masked || !visible.covers(at.key, kSide))) {
    shown.find(visible, masked, parameters.geometry, {at.item, at.head, rows.first, at.key});
    shown.hide_others(weights);
  }
  weights.for_each([&](float& logit, int r, int) {
    logit = fast_exp2(fmaf(logit - reference[r], kLog2E, shift[r]));
  });

  Scores gradients;
  multiply(gradients, step + 2);
  RowDropout dropout;
  dropout.begin(modifiers, rows);
  dropout.apply(gradients, modifiers, at.key);
  // A hidden key's value may be NaN.
  total.for_each([&](float& sum, int r, int column) {
    if (weights.at(r, column) != 0)
      sum = fmaf(weights.at(r, column), gradients.at(r, column) - delta[r], sum);
  });
}

template <typename Element, int kFeatures>
ATTENTILE_DEVICE void compute(Shared<kFeatures>& shared, const BiasGradientParameters& parameters,
                              int group) {
  uint32_t step = 0;
  parameters.for_each_tile([&](const Corner& tile, uint32_t round) {
    MatrixOf<Grid> total;
    total.clear();
    parameters.for_each_term(tile, [&](const Corner& term, int flags) {
      add_term<Element>(total.slabs[0], shared, parameters, term, flags, group, round, step);
      step += 4;
    });
    shared.bias_ring.wait(round);  // in case there was no term
    __syncwarp();
    shared.bias_ring.release(round);
    const int first = tile.query + group * kGroupRows + thread_row(0) / kSlabRows * kSlabRows;
    const Geometry& geometry = parameters.geometry;
    const ScoreMatrix<Element, Grid, false> target(parameters.gradient, tile.item, tile.head,
                                                   {first, geometry.queries},
                                                   {tile.key, geometry.keys});
    target.template write</*kRagged=*/true>(total, parameters.alarm);
  });
}

template <typename Element, int kFeatures>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    attention_bias_gradient(const __grid_constant__ BiasGradientParameters parameters) {
  Shared<kFeatures>& shared = dynamic_shared_memory<Shared<kFeatures>>();
  const auto load = [&](int warp) {
    if (warp == 0) shared.load_operands(parameters);
    if (warp == 1 && elect_one()) shared.load_biases(parameters);
  };
  Roles::run(shared, load,
             [&](int warp) { compute<Element>(shared, parameters, warp / kGroupWarps); });
}

}  // namespace

void launch_bias_gradient(const LaunchArguments& args, const HopperBiasGradientLaunch& launch) {
  const AttentionProblem& problem = args.problem;
  const Numbers gradient = args.numbers(args.data.grad_bias, problem.layouts.grad_bias);
  const BiasGradientParameters parameters{
      KernelInputs(args), {args, kSide, kSide, kSide}, launch, gradient};
  const bool large = larger(problem.key_features, problem.value_features) > kPanelColumns;
  with_kernel<2>(problem.type(), large ? 1 : 0, [&]<typename Element, int kIndex>() {
    constexpr int kFeatures = (kIndex + 1) * kPanelColumns;
    launch_kernel<attention_bias_gradient<Element, kFeatures>, sizeof(Shared<kFeatures>)>(
        launch.blocks, Roles::kThreads, args.stream, parameters);
  });
}

}  // namespace attentile::cuda::hopper
