// The forward pass: out = softmax(Q K^T) V, a tile of keys at a time.
#include "attention/gpu/global_rows.cuh"
#include "attention/gpu/speculative_softmax.cuh"
#include "attention/hopper/forward_results.cuh"
#include "attention/hopper/mild_softcap.cuh"
#include "attention/hopper/query_major.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper {
namespace {

struct ForwardParameters {
  QueryMajorInputs inputs;
  ForwardResults results;
  SoftcapPolynomial polynomial;
};

template <int kIndex>
using Pipeline = QueryMajorPipeline<hopper_tiles::kForwardTiles, kIndex, Pass::forward>;

// One warpgroup, with 64 queries of each tile. It multiplies the last weights by V and the queries
// by the next keys in one go, and then takes the softmax while other groups use the tensor cores.
template <typename Element, typename Shared>
class ForwardConsumer {
 public:
  ATTENTILE_DEVICE ForwardConsumer(Shared& shared, const ForwardParameters& parameters, int warp)
      : shared_(shared),
        parameters_(parameters),
        warp_(warp),
        group_(warp / kGroupWarps),
        turns_(group_) {}

  ATTENTILE_DEVICE void run() {
    for (Share share = await_work(); share.own > 0; share = await_work()) {
      skip_tiles(share.before);
      // Where no tile is skipped, the loop runs on into the next work, so that the tensor cores
      // are busy while results are stored.
      int after = 0;
      bool follows = false;
      do {
        shared_.row_rings[group_].wait(round_);
        end_step_ = step_ + share.own;
        take_first_tile(follows);
        take_other_tiles();
        ++round_;
        follows = true;
        after = share.after;
      } while (after == 0 && (share = await_work()).own > 0 && share.before == 0);

      shared_.value_ring.wait(step_ - 1);
      start_output(weights_);
      finish_output<0>(step_ - 1);
      skip_tiles(after);
      store_results();
    }
  }

 private:
  static constexpr bool kOnlyCaps = Shared::kTiles.score_features == hopper_tiles::kSoftcap;
  // With more features the products hide the hardware's tanh.
  static constexpr bool kTriesPolynomial = kOnlyCaps && Shared::kKeyFeatures <= 128;
  using Scores = typename Shared::Scores;
  using Shown = ShownKeys<Shared::kKeys>;
  using Weights = Fragments<Element, Shared::kKeys>;

  // How many key tiles of a work item this warpgroup skips, takes, and skips again. If it takes
  // none, the block's work is over.
  struct Share {
    int before;
    int own;
    int after;
  };

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return parameters_.inputs.modifiers; }
  ATTENTILE_DEVICE const auto& work(uint32_t round) const {
    return shared_.works[shared_.work_ring.slot(round)];
  }

  ATTENTILE_DEVICE Share await_work() {
    shared_.work_ring.wait(round_);
    const int tiles = warp_uniform(work(round_).steps);
    const Range<int> own = work(round_).own_tiles[group_];
    const int begin = warp_uniform(own.begin);
    const int end = warp_uniform(own.end);
    return {begin, tiles == 0 ? 0 : end - begin, tiles - end};
  }

  ATTENTILE_DEVICE void skip_tiles(int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      shared_.key_ring.wait(step_);
      turns_.wait();
      turns_.pass();
      shared_.pass_over(step_++, bias_step_);
    }
  }

  // If it `follows` other work, that has a last product to go.
  ATTENTILE_DEVICE void take_first_tile(bool follows) {
    Scores scores;
    if (follows) shared_.value_ring.wait(step_ - 1);
    shared_.key_ring.wait(step_);
    turns_.wait();
    if (follows) start_output(weights_);
    start_scores(scores);
    turns_.pass();
    const KeyHeader header = own_header();
    output_.template finish<1>();
    if (follows) {
      release(shared_.value_ring, step_ - 1);
      store_results();
    }
    if constexpr (Shared::kDrops) dropout_.begin(modifiers(), work(round_).rows_of(group_));
    const float scale = to_logits(scores, header, finish_scores<0>(scores, header));
    softmax_.begin(scores, scale, weights_);
    if constexpr (kTriesPolynomial) {
      mild_ = __all_sync(kWholeWarp, fmaxf(softmax_.reference(0), softmax_.reference(1)) <
                                         parameters_.polynomial.largest_reference);
    }
    drop(weights_);
    output_.clear();
  }

  ATTENTILE_DEVICE void take_other_tiles() {
    while (step_ != end_step_) {
      if constexpr (Shared::kTiles.overlaps) {
        Weights spare;
        take_tile_overlapped(weights_, spare);
        if (step_ == end_step_) return copy_weights(spare);
        take_tile_overlapped(spare, weights_);
      } else {
        take_tile();
      }
    }
  }

  ATTENTILE_DEVICE void take_tile() {
    Scores scores;
    shared_.value_ring.wait(step_ - 1);
    shared_.key_ring.wait(step_);
    turns_.wait();
    start_output(weights_);
    start_scores(scores);
    turns_.pass();
    const KeyHeader header = own_header();
    finish_output<1>(step_ - 1);
    weigh(scores, header, finish_scores<0>(scores, header), weights_, [] {});
  }

  // Two warpgroups cannot keep the tensor cores busy like that, but they have the registers for a
  // second set of weights. Their softmax also runs under their own product with V.
  ATTENTILE_DEVICE void take_tile_overlapped(Weights& last_weights, Weights& weights) {
    Scores scores;
    shared_.key_ring.wait(step_);
    turns_.wait();
    start_scores(scores);
    shared_.value_ring.wait(step_ - 1);
    const KeyHeader header = own_header();
    start_output(last_weights);
    turns_.pass();
    weigh(scores, header, finish_scores<1>(scores, header), weights,
          [&] { finish_output<0>(step_ - 2); });
  }

  // From scores to weights, for a tile that is not the first. It calls await_output() once.
  template <typename Await>
  ATTENTILE_DEVICE void weigh(Scores& scores, const KeyHeader& header, const Shown& shown,
                              Weights& weights, Await await_output) {
    const auto finish = [&] { drop(weights); };
    if constexpr (kTriesPolynomial) {
      if (mild_ && !header.is_edge() && softmax_.settled()) [[likely]] {
        mild_ = softmax_.attempt(scores, MildlyCapped(parameters_.polynomial), weights, finish);
        if (mild_) [[likely]]
          return await_output();
      }
    }
    const float scale = to_logits(scores, header, shown);
    if (softmax_.attempt(scores, Scaled{scale * kLog2E}, weights, finish)) [[likely]]
      return await_output();
    softmax_.update(scores, scale, weights, [&](const float(&factors)[kThreadRows]) {
      await_output();
      rescale_output(factors);
    });
    finish();
  }

  // Given a plain copy, ptxas 13.0 puts both sets in the same registers, and overwrites them under
  // a running product. It cannot know that the grid has one axis.
  ATTENTILE_DEVICE void copy_weights(const Weights& source) {
#pragma unroll
    for (int i = 0; i < Shared::kKeys / 4; ++i) weights_.words[i] = source.words[i] + blockIdx.y;
  }

  ATTENTILE_DEVICE void rescale_output(const float (&factors)[kThreadRows]) {
    output_.for_each([&](float& value, int r, int) { value *= factors[r]; });
  }

  ATTENTILE_DEVICE void drop(Weights& weights) const {
    if constexpr (Shared::kDrops) {
      if (Shared::kModified && modifiers().dropout_seed == nullptr) return;
      dropout_.apply(weights, modifiers().dropout, shared_.dropout_keys(step_ - 1));
    }
  }

  // With the weights of the tile before this one.
  ATTENTILE_DEVICE void start_output(Weights& weights) {
    start_product<Element>(output_, Into::add, weights,
                           shared_.values[shared_.value_ring.slot(step_ - 1)].over_rows());
  }

  template <int kStartedLater>
  ATTENTILE_DEVICE void finish_output(uint32_t step) {
    output_.template finish<kStartedLater>();
    release(shared_.value_ring, step);
  }

  ATTENTILE_DEVICE void start_scores(Scores& scores) {
    const int slot = shared_.key_ring.slot(step_);
    start_product<Element>(scores, Into::overwrite,
                           shared_.query_tile(round_, group_).over_columns(),
                           shared_.keys[slot].over_columns());
  }

  ATTENTILE_DEVICE KeyHeader own_header() const {
    return shared_.headers[shared_.key_ring.slot(step_)].for_warp(warp_);
  }

  // The result is for edge tiles only.
  template <int kStartedLater>
  ATTENTILE_DEVICE Shown finish_scores(Scores& scores, const KeyHeader& header) {
    Shown shown;
    if (header.is_edge()) [[unlikely]]
      shown = Shared::shown_keys(parameters_.inputs.geometry, work(round_), header, group_);
    scores.template finish<kStartedLater>();
    release(shared_.key_ring, step_++);
    if (!Shared::kStagesResults && step_ == end_step_) release(shared_.row_rings[group_], round_);
    return shown;
  }

  // Returns the factor that is still missing.
  ATTENTILE_DEVICE float to_logits(Scores& scores, const KeyHeader& header, const Shown& shown) {
    if constexpr (Shared::kModified) {
      scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, modifiers().scale); });
      expose_overflow(scores, modifiers());
      SoftcapTile<Shared::kKeys> softcap;
      shared_.template modify<Element>(scores, softcap, parameters_.inputs, work(round_), header,
                                       group_, bias_step_);
    } else if constexpr (kOnlyCaps) {
      scores.for_each([&](float& score, int, int) {
        score = modifiers().softcap.quick_tangent(score, modifiers().scale);
      });
    }
    if (header.is_edge()) [[unlikely]]
      shown.hide_others(scores);
    const float factor = kOnlyCaps ? modifiers().softcap.cap : modifiers().scale;
    return Shared::kModified ? 1 : factor;
  }

  // For the work of the round before this one. It has few branches, which are slow in code that
  // runs seldom.
  ATTENTILE_DEVICE void store_results() {
    const uint32_t round = round_ - 1;
    const RowSpan rows = work(round).tokens_of(group_);
    RowResult results[kThreadRows];
    bool unusual = modifiers().sinks.present();
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float sum = softmax_.sum(r);
      results[r] = {softmax_.reference(r), sum, fast_reciprocal(sum) * modifiers().dropout.gain};
      unusual |= sum == 0;
    }
    if (__any_sync(kWholeWarp, unusual)) [[unlikely]] {
      const Range<int>* const visible = work(round).visible + group_ * kGroupRows + thread_row(0);
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        results[r] = finish_row(modifiers(), rows.item, rows.head, results[r].reference,
                                checked_sum(results[r].sum, visible[8 * r]));
      }
      clear_rows(output_, results[0].factor == 0, results[1].factor == 0);
    }
    release(shared_.work_ring, round);

    if constexpr (Shared::kStagesResults) {
      rescale_output({results[0].factor, results[1].factor});
      Fragments<Element, Shared::kValueFeatures> rounded;
      rounded.round_from(output_);
      rounded.store(shared_.result_tile(round, group_), 0);
      fence_shared_writes();
      __syncwarp();
      release(shared_.row_rings[group_], round);
      check_rows(parameters_.results.out, rows, rounded);
    } else {
      store_rows<Element>(parameters_.results.out, rows, output_,
                          {results[0].factor, results[1].factor});
    }
    parameters_.results.store_statistics(rows, results[0], results[1]);
  }

  Shared& shared_;
  const ForwardParameters& parameters_;
  const int warp_;
  const int group_;
  const Turns<Shared::kGroups> turns_;

  uint32_t round_ = 0;     // work items begun before this one
  uint32_t step_ = 0;      // key tiles whose scores are done or skipped, in all rounds
  uint32_t end_step_ = 0;  // of this warpgroup's own tiles in this round
  uint32_t bias_step_ = 0;

  Weights weights_;
  Accumulator<Shared::kValueFeatures> output_;
  // With few features, searching every tile costs more than the failures do.
  SpeculativeSoftmax<Element, (Shared::kKeyFeatures > 64)> softmax_;
  RowDropout dropout_;
  bool mild_;  // the warp's logits have so far been within the reach of softcap's polynomial
};

template <typename Element, int kIndex, typename = SpillPolicy<Pipeline<kIndex>::kModified>>
__global__ void __launch_bounds__(Pipeline<kIndex>::Roles::kThreads, 1)
    attention_forward(const __grid_constant__ ForwardParameters parameters) {
  using Shared = Pipeline<kIndex>;
  Shared& shared = dynamic_shared_memory<Shared>();
  Shared::Roles::run(
      shared,
      [&](int warp) {
        if constexpr (Shared::kStagesResults) {
          if (warp == Shared::kRowWarp)
            return exchange_rows(shared, parameters.inputs.maps.q, parameters.results);
        }
        shared.load(parameters.inputs, warp);
      },
      [&](int warp) { ForwardConsumer<Element, Shared>(shared, parameters, warp).run(); });
}

}  // namespace

void launch_forward(const LaunchArguments& args, const HopperLaunch& launch) {
  const ForwardParameters parameters{{args, launch, hopper_tiles::kForwardTiles[launch.tiles]},
                                     ForwardResults(args),
                                     SoftcapPolynomial(args.modifiers())};
  with_kernel<hopper_tiles::kForwardTiles.size()>(
      args.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = Pipeline<kIndex>;
        launch_kernel<attention_forward<Element, kIndex>, sizeof(Shared)>(
            launch.blocks, Shared::Roles::kThreads, args.stream, parameters);
      });
}

}  // namespace attentile::cuda::hopper
