// The forward pass over short rows. Several small blocks share a multiprocessor, so that some load
// while others compute. A row's scores are all in registers, so its softmax takes a single pass.
#include "attention/gpu/online_softmax.cuh"
#include "attention/hopper/short/launches.hpp"
#include "attention/hopper/short/scores.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"

namespace attentile::cuda::hopper::short_rows {
namespace {

struct ForwardParameters : Inputs {
  VectorRows out;
  NarrowView<float> lse, row_stats;
};

// A warpgroup's work on one tile of queries.
template <typename Element, int kFeatures, ShortTier kTier>
class QueryOwner {
 public:
  ATTENTILE_DEVICE QueryOwner(const ForwardParameters& parameters, const Sequence& sequence,
                              const Slab& slab)
      : parameters_(parameters),
        rows_(sequence.query_rows(slab.head, slab.first_query)),
        own_{parameters, sequence, rows_.head, slab.first_query + thread_row(0)} {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
      own_.keys[r] = parameters.keys_of<kTier>(sequence, rows_.head, own_.query + 8 * r);
    own_.needs_mask_bits = parameters.needs_mask_bits<kTier>(sequence, rows_.head, own_.query);
  }

  // Over the first kCount keys. The results leave through the queries' side of `stages`.
  template <int kCount, int kKeyRows>
  ATTENTILE_DEVICE void attend(Pairs<kFeatures> stages, int stage,
                               Pairs<kFeatures, kKeyRows> keys) {
    const bool has_rows = __any_sync(kWholeWarp, own_.query < own_.sequence.queries);
    auto bias = own_.template fetch_bias<kCount>(0);
    Accumulator<kCount> scores;
    start_product<Element>(scores, Into::overwrite, stages.over_columns(stage),
                           keys.over_columns(kKeys));
    scores.finish();
    RowResult results[kThreadRows] = {};
    if (has_rows) {
      SoftcapDerivatives<kCount> unused;
      if constexpr (kTier == general) own_.to_logits(scores, bias, 0, unused);
      own_.hide(scores, 0, -kInfinity);
      take_softmax(scores, results);
      if (own_.drops()) {
        own_.hash_dropout_rows();
        own_.template draw_dropout<kCount>(0, [&](int r, int column, bool kept) {
          if (!kept) scores.at(r, column) = 0;
        });
      }
    }
    Fragments<Element, kCount> weights;
    weights.round_from(scores);
    Accumulator<kFeatures> out;
    start_product<Element>(out, Into::overwrite, weights, keys.template over_rows<kCount>(kValues));
    out.finish();
    if (!has_rows) return;
    finish_rows(results);
    const auto blind = [&](int r) {
      return own_.keys[r].empty() && own_.query + 8 * r < own_.sequence.queries;
    };
    clear_rows(out, blind(0), blind(1));
    WarpRows(stages, stage)
        .template store<Element>(parameters_.out, rows_, parameters_.alarm, out,
                                 {results[0].factor, results[1].factor});
  }

 private:
  // Turns scores into weights, and leaves each row's reference and this thread's part of its sum.
  template <int kCount>
  ATTENTILE_DEVICE void take_softmax(Accumulator<kCount>& scores,
                                     RowResult (&results)[kThreadRows]) const {
    const float scale = kTier == general ? 1 : parameters_.modifiers.scale;
    float peak[kThreadRows];
    float shift[kThreadRows];
    find_peaks(scores, scale, peak);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      results[r].reference = row_maximum(peak[r]);
      peak[r] = results[r].reference == -kInfinity ? 0 : results[r].reference;
      shift[r] = -peak[r] * kLog2E;
    }
    float gain = scale * kLog2E;
    if (__any_sync(kWholeWarp, fmaxf(fabsf(peak[0]), fabsf(peak[1])) > kLargestFoldedReference)) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
        (fabsf(peak[r]) > kLargestFoldedReference ? shift[r] : peak[r]) = 0;
      scores.for_each([&](float& score, int r, int) { score = __fmul_rn(score, scale) - peak[r]; });
      gain = kLog2E;
    }
    // Adding to -0 changes nothing, so the compiler drops those additions.
    float sums[kThreadRows][2] = {{-0.0F, -0.0F}, {-0.0F, -0.0F}};
    scores.for_each([&](float& score, int r, int column) {
      score = fast_exp2(fmaf(score, gain, shift[r]));
      sums[r][column % 2] += score;
    });
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) results[r].sum = sums[r][0] + sums[r][1];
  }

  ATTENTILE_DEVICE void finish_rows(RowResult (&results)[kThreadRows]) const {
    const ScoreModifiers& modifiers = parameters_.modifiers;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      RowResult& row = results[r];
      row.sum = checked_sum(row_total(row.sum), own_.keys[r]);
      if (kTier >= masked && modifiers.sinks.present()) {
        row = finish_row(modifiers, rows_.item, rows_.head, row.reference, row.sum);
      } else {
        row.factor = modifiers.dropout.gain * fast_reciprocal(row.sum);
        if (row.sum == 0) row = {};
      }
    }
    // The four threads that share a pair of rows take one number each, and two of them an LSE.
    const int r = lane_index() % 2;
    const int row = thread_row(r);
    const int column = lane_index() / 2 % 2;
    const float reference = r == 0 ? results[0].reference : results[1].reference;
    const float log_sum = __logf(r == 0 ? results[0].sum : results[1].sum);
    if (parameters_.lse.present() && row < rows_.count && column == 0)
      *parameters_.lse.at(rows_, row) = reference + log_sum;
    if (parameters_.row_stats.present() && row < rows_.count)
      *parameters_.row_stats.at(rows_, row, column) = column == 0 ? reference : log_sum;
  }

  const ForwardParameters& parameters_;
  RowSpan rows_;
  QueryPair<Element, kTier> own_;
};

// Calls run<count>() with the least multiple of 32 that holds the keys, up to kMost.
template <int kMost, typename Run>
ATTENTILE_DEVICE void with_key_count(int keys, Run run) {
  if constexpr (kMost > 32) {
    if (keys <= kMost - 32) return with_key_count<kMost - 32>(keys, run);
  }
  run.template operator()<kMost>();
}

template <typename Element, int kFeatures, int kKeyTiles, int kGroups, ShortTier kTier,
          typename = SpillPolicy<kTier == general>>
__global__ void __launch_bounds__(kGroups* kGroupThreads, 1)
    attention_short_forward(const __grid_constant__ ForwardParameters parameters) {
  let_next_kernel_start();
  const ShortPlan& plan = parameters.plan;
  const Task task = parameters.task();
  const Sequence sequence = parameters.sequence(task.run);
  TileCursor next{parameters.heads_of(task), parameters.queries_of(task, sequence)};
  if (next.queries.empty()) return;

  // A block's one or two warpgroups take its tiles in turn. The sides of `stages` are two stages.
  const int group = warp_index() / kGroupWarps;
  const int warp = warp_index() % kGroupWarps;
  const Pairs<kFeatures> stages{plan.shared.queries + group * plan.shared.query_bytes};
  Slab slab{next.head, 0};
  const auto request = [&](int stage) {
    if (next.done()) return;
    slab = next.slab(warp, sequence);
    const RowSpan rows = sequence.query_rows(slab.head, slab.first_query);
    WarpRows(stages, stage).load(parameters.q, rows, {0, rows.count});
  };
  if (group > 0) next = next.next();
  request(0);
  const Pairs<kFeatures, kKeyTiles * kTile> keys{0};
  const Range<int> in_sight = parameters.keys_in_sight<kTier>(task, sequence);
#pragma unroll 1
  for (int first = group * kTile; first < larger(in_sight.end, 1); first += plan.groups * kTile)
    load_keys(keys, first, parameters, task, sequence, first, in_sight);
  if constexpr (kTier >= masked) hash_dropout_keys(parameters);

#pragma unroll 1
  for (int round = 0; round == 0 || !next.done(); ++round) {
    const TileCursor tile = next;
    const Slab own = slab;
    next = plan.groups == 1 ? next.next() : next.next().next();
    commit_copies();
    request(round % 2 ^ 1);
    commit_copies();
    QueryOwner<Element, kFeatures, kTier> owner(parameters, sequence, own);
    wait_for_copies<1>();
    fence_shared_writes();
    // A barrier that is named at run time makes a block reserve all 16, and then fewer blocks fit.
    if (round == 0) {
      __syncthreads();
    } else {
      group == 0 ? named_barrier_sync(1, kGroupThreads) : named_barrier_sync(2, kGroupThreads);
    }
    if (tile.done()) return;
    const int seen = sequence.band_of({tile.first_query, tile.first_query + kTile}).end;
    with_key_count<kKeyTiles * kTile>(smaller(seen, in_sight.end), [&]<int kCount>() {
      owner.template attend<kCount>(stages, round % 2, keys);
    });
  }
}

}  // namespace

void launch_forward(const LaunchArguments& args, const ShortPlan& plan) {
  const RowStatistics statistics = args.statistics();
  const ForwardParameters parameters{
      {args, plan}, args.out(), statistics.lse, statistics.row_stats};
  with_short_kernel(args.problem.type(), plan,
                    [&]<typename Element, int kIndex, ShortTier kTier>() {
                      with_index<kShortForwardTiles>(plan.key_tiles - 1, [&]<int kLastTile>() {
                        constexpr ShortKernel kKernel = kShortKernels[kIndex];
                        constexpr ShortTier kOwnTier = kTier == biased ? general : kTier;
                        constexpr int kGroups = kKernel.forward_groups[kLastTile];
                        if constexpr (kGroups > 0) {
                          launch_kernel<attention_short_forward<Element, kKernel.features,
                                                                kLastTile + 1, kGroups, kOwnTier>>(
                              launch_config(plan), args.stream, parameters);
                        }
                      });
                    });
}

}  // namespace attentile::cuda::hopper::short_rows
