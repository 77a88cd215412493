// The whole backward pass over short rows, in one kernel. Each warpgroup keeps dK and dV of 64 keys
// in its registers. Since the block has all the keys, it also finishes each tile's dQ on the spot.
#include "attention/gpu/score_matrix.cuh"
#include "attention/hopper/short/bias_sums.cuh"
#include "attention/hopper/short/launches.hpp"
#include "attention/hopper/short/query_stream.cuh"
#include "attention/hopper/short/scores.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"

namespace attentile::cuda::hopper::short_rows {
namespace {

constexpr int kStep = kShortStep;
constexpr int kTileSteps = kTile / kStep;
constexpr unsigned kWholeTile = (1U << kTileSteps) - 1;
using StepGrid = WarpGrid<kTile, kStep, kGroupWarps, 1>;

struct BackwardParameters : BackwardInputs {
  VectorRows grad_q, grad_k, grad_v;
  Numbers grad_bias;
  BiasSums bias_sums;
};

enum ScoreSide { kWeights, kScoreGradients };

// One warpgroup's work on one sequence.
template <typename Element, int kFeatures, ShortTier kTier>
struct KeyOwner {
  using Stream = QueryStream<Element, kFeatures, kTier>;

  const BackwardParameters& parameters;
  const Task& task;
  const Sequence& sequence;
  int group;
  int warp;  // in the group

  // The first group also loads the queries, and the last, which has the fewest keys, computes dQ.
  ATTENTILE_DEVICE void run() const {
    const Stream stream{parameters, sequence, warp};
    TileCursor tile{parameters.heads_of(task), parameters.queries_of(task, sequence)};
    Accumulator<kFeatures> grad_k;
    Accumulator<kFeatures> grad_v;
    if (tile.queries.empty()) {
      tile.head = tile.heads.end;
    } else {
      if (group == 0) stream.request(tile, 0);
      const Range<int> in_sight = parameters.keys_in_sight<kTier>(task, sequence);
      if (group * kTile < sequence.keys)
        load_keys(key_tile(group), 0, parameters, task, sequence, group * kTile, in_sight);
    }
    grad_k.clear();
    grad_v.clear();

#pragma unroll 1
    for (unsigned index = 0; !tile.done(); ++index, tile = tile.next()) {
      const Slab slab = tile.slab(warp, sequence);
      if (group == 0) {
        stream.receive(tile, slab, index);
      } else {
        wait_for_all_copies();
      }
      fence_shared_writes();
      __syncthreads();
      if (group == 0 && index > 0) stream.request(tile.next(), index + 1);

      const Pairs<kFeatures> queries = query_tile<kFeatures>(parameters, index);
      const unsigned live = live_steps();
      const unsigned own_steps = live >> group * kTileSteps & kWholeTile;
      if (own_steps != 0) differentiate(slab, queries, own_steps);
      fence_shared_writes();
      __syncthreads();

      if (own_steps != 0) {
        start_product<Element>(grad_v, Into::add, scores(group).over_rows(kWeights),
                               queries.over_rows(kGradOuts));
        start_product<Element>(grad_k, Into::add, scores(group).over_rows(kScoreGradients),
                               queries.over_rows(kQueries));
        grad_k.finish();
        grad_v.pin_all();
      }
      if (group == parameters.plan.groups - 1 && parameters.grad_q.present())
        write_query_gradient(sequence.query_rows(slab.head, slab.first_query), live);
    }

    const RowSpan rows =
        sequence.key_rows(task.head_group * parameters.plan.splits + task.split, group * kTile);
    if (!has_rows(rows)) return;
    // The last group may still be reading these keys, but not the values.
    const WarpRows staging(key_tile(group), kValues);
    const float scale = parameters.modifiers.scale;
    const float gain = parameters.modifiers.dropout.gain;
    if (parameters.grad_k.present())
      staging.template store<Element>(parameters.grad_k, rows, parameters.alarm, grad_k,
                                      {scale, scale});
    if (parameters.grad_v.present())
      staging.template store<Element>(parameters.grad_v, rows, parameters.alarm, grad_v,
                                      {gain, gain});
  }

 private:
  static ATTENTILE_DEVICE bool has_rows(const RowSpan& rows) {
    return __any_sync(kWholeWarp, thread_row(0) < rows.count);
  }

  static ATTENTILE_DEVICE Pairs<kFeatures> key_tile(int tile) { return Pairs<kFeatures>{0}[tile]; }

  ATTENTILE_DEVICE Pairs<kTile> scores(int tile) const {
    return Pairs<kTile>{parameters.plan.shared.scores}[tile];
  }

  ATTENTILE_DEVICE bool writes_bias_gradient() const {
    return kTier >= biased && parameters.grad_bias.present();
  }

  // A bit for each step that any query of the tile sees. A bias's gradient needs the zeros too.
  ATTENTILE_DEVICE unsigned live_steps() const {
    if (writes_bias_gradient()) return (1U << ceil_div<unsigned>(sequence.keys, kStep)) - 1;
    const auto& warps = query_rows(parameters).live_steps;
    return warp_uniform(warps[0] | warps[1] | warps[2] | warps[3]);
  }

  // Leaves P and dS of the group's keys in shared memory.
  ATTENTILE_DEVICE void differentiate(const Slab& slab, Pairs<kFeatures> queries,
                                      unsigned steps) const {
    QueryPair<Element, kTier> own{parameters, sequence, slab.head,
                                  slab.first_query + thread_row(0)};
    own.needs_mask_bits = kTier >= masked && query_rows(parameters).needs_mask_bits[warp];
    own.hash_dropout_rows();
    const bool warp_has_rows = __any_sync(kWholeWarp, own.query < sequence.queries);
    const Pairs<kFeatures> keys = key_tile(group);
#pragma unroll 1
    for (int step = 0; step < kTileSteps; ++step) {
      const int first_key = group * kTile + step * kStep;
      const auto store = [&](ScoreSide side, const Fragments<Element, kStep>& numbers) {
        const uint32_t first = WarpRows(scores(group), side).matrices(0);
#pragma unroll
        for (int i = 0; i < kStep / 16; ++i)
          store_matrices(first ^ (step * kStep / 16 + i) * 32, numbers.words + 4 * i);
      };
      if ((steps >> step & 1) != 0) {
        auto bias = own.template fetch_bias<kStep>(first_key);
        Accumulator<kStep> weights;
        MatrixOf<StepGrid> gradients;
        start_product<Element>(weights, Into::overwrite, queries.over_columns(kQueries),
                               keys.over_columns(kKeys, step * kStep));
        start_product<Element>(gradients.slabs[0], Into::overwrite, queries.over_columns(kGradOuts),
                               keys.over_columns(kValues, step * kStep));
        gradients.slabs[0].finish();
        weights.pin_all();
        if (warp_has_rows) {
          differentiate(own, first_key, bias, weights, gradients);
          Fragments<Element, kStep> rounded;
          rounded.round_from(weights);
          store(kWeights, rounded);
          rounded.round_from(gradients.slabs[0]);
          store(kScoreGradients, rounded);
          continue;
        }
      }
      store(kWeights, {});
      store(kScoreGradients, {});
    }
  }

  // From S and dP to P, less the weights that are dropped, and dS.
  ATTENTILE_DEVICE void differentiate(QueryPair<Element, kTier>& own, int first_key,
                                      BiasPart<Element, kStep>& bias, Accumulator<kStep>& weights,
                                      MatrixOf<StepGrid>& matrix) const {
    const ScoreModifiers& modifiers = parameters.modifiers;
    Accumulator<kStep>& gradients = matrix.slabs[0];
    const auto* const first_row = query_rows(parameters).rows + thread_row(0);
    const ShortQueryRows::Row rows[] = {first_row[0], first_row[8]};
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) own.keys[r] = {rows[r].key_begin, rows[r].key_end};

    float gain = modifiers.scale * kLog2E;
    SoftcapDerivatives<kStep> derivatives;
    const bool unfolded = __any_sync(kWholeWarp, rows[0].reference != 0 || rows[1].reference != 0);
    if (kTier >= biased || unfolded) {
      own.to_logits(weights, bias, first_key, derivatives);
      if (unfolded) weights.for_each([&](float& logit, int r, int) { logit -= rows[r].reference; });
      gain = kLog2E;
    }
    weights.for_each(
        [&](float& score, int r, int) { score = fast_exp2(fmaf(score, gain, rows[r].shift)); });
    own.hide(weights, first_key, 0);

    if (own.drops()) {
      own.template draw_dropout<kStep>(first_key, [&](int r, int column, bool kept) {
        float& gradient = gradients.at(r, column);
        gradient =
            weights.at(r, column) * (modifiers.dropout.apply(gradient, kept) - rows[r].delta);
        if (!kept) weights.at(r, column) = 0;
      });
    } else {
      gradients.for_each([&](float& gradient, int r, int column) {
        gradient = weights.at(r, column) * (gradient - rows[r].delta);
      });
    }
    if (writes_bias_gradient()) write_bias_gradient(own, first_key, matrix);
    if (kTier == general && modifiers.softcap.present()) derivatives.apply(gradients);
  }

  ATTENTILE_DEVICE void write_bias_gradient(const QueryPair<Element, kTier>& own, int first_key,
                                            MatrixOf<StepGrid>& gradients) const {
    const int queries = sequence.queries;
    const int all_keys = sequence.keys;
    if (kTier == general && parameters.bias_sums.data == nullptr) {
      const ScoreMatrix<Element, StepGrid, false> target(
          parameters.grad_bias, sequence.item, own.head,
          {own.query / kSlabRows * kSlabRows, queries}, {first_key, all_keys});
      target.template write</*kRagged=*/true>(gradients, parameters.alarm);
    } else if (own.query < queries) {
      parameters.bias_sums.add(gradients.slabs[0], task.run,
                               sequence.item == task.run * parameters.plan.run_sequences, own.head,
                               own.query, first_key, all_keys);
    }
  }

  ATTENTILE_DEVICE void write_query_gradient(const RowSpan& rows, unsigned live) const {
    Accumulator<kFeatures> grad_q;
    grad_q.clear();
#pragma unroll 1
    for (int tile = 0; live != 0; ++tile, live >>= kTileSteps) {
      if ((live & kWholeTile) == 0) continue;
      start_product<Element>(grad_q, Into::add, scores(tile).over_columns(kScoreGradients),
                             key_tile(tile).over_rows(kKeys));
      grad_q.finish();
    }
    // It leaves through the group's own scores, once every warp has finished with those.
    named_barrier_sync(1, kGroupThreads);
    if (!has_rows(rows)) return;
    const float scale = parameters.modifiers.scale;
    WarpRows(Pairs<kFeatures>{scores(group).offset}, 0)
        .template store<Element>(parameters.grad_q, rows, parameters.alarm, grad_q, {scale, scale});
  }
};

template <typename Element, int kFeatures, int kGroups, ShortTier kTier,
          typename = SpillPolicy<kTier != plain>>
__global__ void __launch_bounds__(kGroups* kGroupThreads, 1)
    attention_short_backward(const __grid_constant__ BackwardParameters parameters) {
  let_next_kernel_start();
  if constexpr (kTier >= masked) hash_dropout_keys(parameters);
  const Task task = parameters.task();
  const int group = warp_index() / kGroupWarps;
  const int warp = warp_index() % kGroupWarps;
  const int first = task.run * parameters.plan.run_sequences;
  const int end = smaller(first + parameters.plan.run_sequences, parameters.sequences);
#pragma unroll 1
  for (int item = first; item < end; ++item) {
    if (item > first) __syncthreads();
    const Sequence sequence = parameters.sequence(item);
    KeyOwner<Element, kFeatures, kTier>{parameters, task, sequence, group, warp}.run();
    if (kTier < biased) return;  // only a shared bias makes a run longer
  }
}

}  // namespace

void launch_backward(const LaunchArguments& args, const ShortPlan& plan) {
  const AttentionProblem& problem = args.problem;
  const AttentionLayouts& layouts = problem.layouts;
  const BackwardParameters parameters{
      {{args, plan},
       args.rows(args.data.out, layouts.out, problem.value_features),
       args.rows(args.data.grad_out, layouts.grad_out, problem.value_features),
       args.view<const float>(args.data.row_stats, layouts.row_stats),
       args.view<const float>(args.data.grad_lse, layouts.grad_lse),
       SavedRows(problem)},
      args.grad_q(),
      args.grad_k(),
      args.grad_v(),
      args.numbers(args.data.grad_bias, layouts.grad_bias),
      {args, plan}};
  with_short_kernel(problem.type(), plan, [&]<typename Element, int kIndex, ShortTier kTier>() {
    constexpr ShortKernel kKernel = kShortKernels[kIndex];
    if constexpr (kKernel.backward_groups > 0) {
      launch_kernel<
          attention_short_backward<Element, kKernel.features, kKernel.backward_groups, kTier>>(
          launch_config(plan), args.stream, parameters);
    }
  });
  if (plan.bias_sums_offset) launch_bias_totals(args, plan);
}

}  // namespace attentile::cuda::hopper::short_rows
