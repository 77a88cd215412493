// The panel kernels in which a block keeps 64 queries: the forward pass, whose weights are P and
// multiply V, and the queries' gradient, whose weights are dS and multiply K.
#include "attention/gpu/online_softmax.cuh"
#include "attention/hopper/kept_weights.cuh"
#include "attention/hopper/panel_pipeline.cuh"
#include "attention/hopper/query_major.cuh"
#include "attention/hopper/row_terms.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper {
namespace {

struct PanelQueryParameters {
  QueryMajorInputs inputs;
  PanelCounts panels;
  ResultRows results;
  RowStatistics statistics;
};

template <Pass kPass>
struct PanelQueryShared {
  static constexpr bool kForward = kPass == Pass::forward;
  static constexpr int kWorkStages = 3;
  using Pipeline = PanelPipeline<kForward ? 1 : 2>;
  using Work = QueryWork<1, kGroupRows>;

  Pipeline pipeline;
  Work works[kWorkStages];
  Ring<kWorkStages> work_ring;
  Barrier nearly_done;  // the key loader asks for the next work

  ATTENTILE_DEVICE void init() {
    pipeline.init();
    work_ring.init(1, kGroupWarps + 3);
    nearly_done.init(1);
  }

  ATTENTILE_DEVICE void load(const PanelQueryParameters& parameters, int warp) {
    if (warp == 0) {
      pick_query_work(works, work_ring, nearly_done, parameters.inputs);
    } else if (warp == 1) {
      load_queries(parameters);
    } else {
      load_keys(parameters, warp == 2);
    }
  }

 private:
  ATTENTILE_DEVICE void load_queries(const PanelQueryParameters& parameters) {
    const TensorMaps& maps = parameters.inputs.maps;
    follow_work(works, work_ring, [&](const Work& work, uint32_t round) {
      const RowSpan tokens = work.tokens_of(0);
      const PanelSource q{maps.q, tokens, parameters.panels.keys};
      const PanelSource grad_out{maps.grad_out, tokens, parameters.panels.values};
      if (round > 0) pipeline.prefetch_kept(q);
      if (round > 0 && !kForward) pipeline.prefetch_kept(grad_out);
      pipeline.load_kept(0, round, q);
      if constexpr (!kForward) pipeline.load_kept(1, round, grad_out);
    });
  }

  ATTENTILE_DEVICE void load_keys(const PanelQueryParameters& parameters, bool for_scores) {
    // Claiming work any earlier than this would unbalance the end of the grid.
    constexpr int kStepsOfNotice = 2;
    const QueryMajorInputs& inputs = parameters.inputs;
    typename Pipeline::Counts counts;
    follow_work(works, work_ring, [&](const Work& work, uint32_t) {
      int until_notice = larger(work.steps - kStepsOfNotice, 0);
      const int key_head = work.head / inputs.heads_per_key_head;
      const int value_head = work.head / inputs.heads_per_value_head;
      work.for_each_tile(inputs.geometry, [&](int first_key, int flags) {
        const auto source = [&](const CUtensorMap& map, int head, int panels) {
          return PanelSource{map,
                             {work.item, head, work.key_origin + first_key, kGroupRows},
                             panels,
                             kForward ? &inputs.geometry.pages : nullptr};
        };
        const auto k = [&] { return source(inputs.maps.k, key_head, parameters.panels.keys); };
        const auto v = [&] { return source(inputs.maps.v, value_head, parameters.panels.values); };
        if (!for_scores) return pipeline.stream_for_sums(kForward ? v() : k(), counts);
        if (until_notice-- == 0 && lane_index() == 0) nearly_done.arrive();
        pipeline.stream_for_scores(k(), counts);
        if constexpr (!kForward) pipeline.stream_for_scores(v(), counts);
        if ((flags & kTileBiased) == 0) return;
        pipeline.stream_bias(inputs.maps.bias, inputs.modifiers.bias,
                             {work.item, work.head, work.queries.begin, first_key}, counts);
      });
    });
  }
};

// The warpgroup that makes the weights.
template <typename Element, typename Shared>
class QueryScorer {
 public:
  ATTENTILE_DEVICE QueryScorer(Shared& shared, const PanelQueryParameters& parameters)
      : shared_(shared), parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    for (;; ++round_) {
      shared_.work_ring.wait(round_);
      steps_left_ = warp_uniform(work().steps);
      if (steps_left_ == 0) return shared_.pipeline.send_end(counts_);
      if constexpr (Shared::kForward) {
        attend();
      } else {
        differentiate();
      }
      __syncwarp();
      shared_.work_ring.release(round_);
    }
  }

 private:
  using Weights = Fragments<Element, kGroupRows>;

  ATTENTILE_DEVICE const QueryMajorInputs& inputs() const { return parameters_.inputs; }
  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return inputs().modifiers; }
  ATTENTILE_DEVICE const auto& work() const {
    return shared_.works[shared_.work_ring.slot(round_)];
  }
  ATTENTILE_DEVICE RowSpan rows() const { return work().rows_of(0); }
  ATTENTILE_DEVICE RowSpan tokens() const { return work().tokens_of(0); }
  ATTENTILE_DEVICE Range<int> visible(int row) const { return work().visible[row]; }
  ATTENTILE_DEVICE Corner corner(int first_key) const {
    return {work().item, work().head, rows().first, first_key};
  }

  ATTENTILE_DEVICE void attend() {
    const QueryDropout dropout(modifiers(), rows());
    OnlineSoftmax softmax;
    work().for_each_tile(inputs().geometry, [&](int first_key, int flags) {
      PanelScores scores;
      --steps_left_;
      multiply(scores, 0, parameters_.panels.keys);
      // Later rows may be another sequence's, and must not sway the softmax's vote.
      if (const int count = rows().count; count < kGroupRows) [[unlikely]]
        clear_rows(scores, thread_row(0) >= count, thread_row(1) >= count);
      SoftcapTile<kGroupRows> softcap;
      to_logits(scores, softcap, first_key, flags);
      float correction[kThreadRows] = {};
      const bool moved = softmax.update(scores, 1, correction);
      drop(scores, dropout, first_key, 1);  // the row's factor has the gain
      Weights weights;
      weights.round_from(scores);
      shared_.pipeline.send_weights(weights, untrusted_keys(first_key), moved, correction, counts_);
    });

    RowResult results[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float sum = row_total(softmax.totals().partial_sum[r]);
      results[r] = finish_row(modifiers(), work().item, work().head, softmax.totals().reference[r],
                              checked_sum(sum, visible(thread_row(r))));
    }
    shared_.pipeline.send_results(
        tokens(),
        {{results[0].factor, results[0].factor == 0}, {results[1].factor, results[1].factor == 0}},
        counts_);
    const RowSpan own = tokens();
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (thread_first_column() != 0 || thread_row(r) >= own.count) continue;
      parameters_.statistics.write(own.item, own.head, own.first + thread_row(r),
                                   results[r].reference, __logf(results[r].sum));
    }
  }

  ATTENTILE_DEVICE void differentiate() {
    const QueryDropout dropout(modifiers(), rows());
    const RowTerms terms(inputs(), rows());
    work().for_each_tile(inputs().geometry, [&](int first_key, int flags) {
      PanelScores scores;
      PanelScores gradients;
      --steps_left_;
      multiply(scores, 0, parameters_.panels.keys);
      multiply(gradients, 1, parameters_.panels.values);
      const uint64_t garbage = untrusted_keys(first_key);
      if (garbage != 0) [[unlikely]] {
        zero_columns(scores, garbage);
        zero_columns(gradients, garbage);
      }
      SoftcapTile<kGroupRows> softcap;
      to_logits(scores, softcap, first_key, flags);
      drop(gradients, dropout, first_key, modifiers().dropout.gain);
      gradients.for_each([&](float& gradient, int r, int column) {
        const float logit = scores.at(r, column) - terms.reference[r];
        gradient = fast_exp2(fmaf(logit, kLog2E, terms.shift[r])) * (gradient - terms.delta[r]);
      });
      softcap.differentiate(gradients, modifiers());
      Weights rounded;
      rounded.round_from(gradients);
      shared_.pipeline.send_weights(rounded, garbage, false, {}, counts_);
    });
    const auto row = [&](int r) {
      return RowFactor{modifiers().scale, visible(thread_row(r)).empty()};
    };
    shared_.pipeline.send_results(tokens(), {row(0), row(1)}, counts_);
  }

  ATTENTILE_DEVICE void multiply(PanelScores& result, int product, int panels) {
    shared_.pipeline.template multiply<Element>(result, product, panels, round_, steps_left_ == 0,
                                                counts_);
  }

  ATTENTILE_DEVICE void to_logits(PanelScores& scores, SoftcapTile<kGroupRows>& softcap,
                                  int first_key, int flags) {
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, modifiers().scale); });
    expose_overflow(scores, modifiers());
    softcap.apply(scores, modifiers());
    if ((flags & kTileBiased) != 0)
      shared_.pipeline.template add_bias<Element, false>(scores, modifiers(), counts_);
    apply_alibi<false>(scores, modifiers(), inputs().geometry, corner(first_key));
    const bool masked = (flags & kTileMasked) != 0;
    const int strip = thread_row(0) / kWarpThreads;
    if (__any_sync(kWholeWarp, masked || !work().common[strip].covers(first_key, kGroupRows))) {
      ShownKeys<kGroupRows> shown;
      shown.find(visible(shown.own_row()), masked, inputs().geometry, corner(first_key));
      shown.hide_others(scores);
    }
  }

  ATTENTILE_DEVICE void drop(PanelScores& tile, const QueryDropout& dropout, int first_key,
                             float gain) const {
    if (modifiers().dropout_seed == nullptr) return;
    KeptWeights kept;
    kept.draw(modifiers().dropout, dropout, first_key);
    kept.apply(tile, gain);
  }

  // A bit for each key of the tile that may be garbage.
  ATTENTILE_DEVICE uint64_t untrusted_keys(int first_key) const {
    const Range<int> trusted = work().trusted;
    if (trusted.covers(first_key, kGroupRows)) [[likely]]
      return 0;
    const auto before = [&](int key) {
      const int count = larger(key - first_key, 0);
      return count >= kGroupRows ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
    };
    return before(trusted.begin) | ~before(trusted.end);
  }

  static ATTENTILE_DEVICE void zero_columns(PanelScores& tile, uint64_t columns) {
    columns >>= thread_first_column();
    tile.for_each([&](float& value, int, int column) {
      if ((columns >> column & 1) != 0) value = 0;
    });
  }

  Shared& shared_;
  const PanelQueryParameters& parameters_;
  typename Shared::Pipeline::Counts counts_;
  uint32_t round_ = 0;  // work items before this one
  int steps_left_ = 0;
};

template <typename Element, Pass kPass, typename = MaySpill>
__global__ void __launch_bounds__(PanelQueryShared<kPass>::Pipeline::Roles::kThreads, 1)
    attention_panel_query_major(const __grid_constant__ PanelQueryParameters parameters) {
  using Shared = PanelQueryShared<kPass>;
  Shared& shared = dynamic_shared_memory<Shared>();
  if (kPass == Pass::backward) let_next_kernel_start();
  Shared::Pipeline::Roles::run(
      shared, [&](int warp) { shared.load(parameters, warp); },
      [&](int warp) {
        if (warp < kGroupWarps) {
          QueryScorer<Element, Shared>(shared, parameters).run();
        } else {
          shared.pipeline.template sum<Element>(warp / kGroupWarps - 1, parameters.results);
        }
      });
}

template <Pass kPass>
void launch(const LaunchArguments& args, const HopperLaunch& launch, const ResultRows& results) {
  const PanelQueryParameters parameters{{args, launch, hopper_tiles::kPanelQueryTiles},
                                        PanelCounts(args.problem),
                                        results,
                                        args.statistics()};
  using Shared = PanelQueryShared<kPass>;
  with_element(args.problem.type(), [&]<typename Element>() {
    launch_kernel<attention_panel_query_major<Element, kPass>, sizeof(Shared)>(
        launch.blocks, Shared::Pipeline::Roles::kThreads, args.stream, parameters);
  });
}

}  // namespace

void launch_panel_forward(const LaunchArguments& args, const HopperLaunch& planned) {
  launch<Pass::forward>(args, planned, args.out());
}

void launch_panel_query_gradient(const LaunchArguments& args, const HopperLaunch& planned) {
  launch<Pass::backward>(args, planned, args.grad_q());
}

}  // namespace attentile::cuda::hopper
