// The forward pass: out = softmax(Q K^T) V, a tile of keys at a time.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/forward_loop.cuh"
#include "attention/hopper/forward_results.cuh"
#include "attention/hopper/mild_softcap.cuh"
#include "attention/hopper/query_major.cuh"

namespace attentile::cuda::hopper {

struct ForwardParameters {
  QueryMajorInputs inputs;
  ForwardResults results;
  SoftcapPolynomial polynomial;
  bool zeroes_spare_queries;
};

// Its rows are neighbouring queries of one head.
template <typename Element, typename Shared>
class ForwardConsumer : public ForwardLoop<ForwardConsumer<Element, Shared>, Element, Shared> {
  using Loop = ForwardLoop<ForwardConsumer, Element, Shared>;
  friend Loop;
  using Loop::group_, Loop::output_, Loop::round_, Loop::shared_, Loop::softmax_, Loop::step_;
  using Loop::work;
  using typename Loop::Scores, typename Loop::Weights;

 public:
  ATTENTILE_DEVICE ForwardConsumer(Shared& shared, const ForwardParameters& parameters, int warp)
      : Loop(shared, warp), parameters_(parameters) {}

 private:
  static constexpr bool kOnlyCaps = Shared::kTiles.score_features == hopper_tiles::kSoftcap;
  // With more features the products hide the hardware's tanh.
  static constexpr bool kTriesPolynomial = kOnlyCaps && Shared::kKeyFeatures <= 128;
  using Header = typename Shared::Header;
  using Shown = ShownKeys<Shared::kKeys>;

  // The tensor cores see what the copy engine wrote without a fence.
  static ATTENTILE_DEVICE void see_copies() {}

  // The rows after a packed sequence's last are the next sequence's. Their results are dropped, but
  // they take part in the softmax's votes, and so could change the last bits of the others.
  ATTENTILE_DEVICE void prepare_queries() {
    if (!parameters_.zeroes_spare_queries) [[likely]]
      return;
    constexpr int kWarpRows = kGroupRows / kGroupWarps;
    const int first = thread_row(0) & -kWarpRows;
    const int count = work(round_).rows_of(group_).count;
    shared_.query_tile(round_, group_)
        .zero_rows({larger(count, first), count > first ? first + kWarpRows : 0},
                   [](int) { return true; });
    share_writes_in_group(group_);
  }

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return parameters_.inputs.modifiers; }

  ATTENTILE_DEVICE Header own_header() const {
    return shared_.headers[shared_.key_ring.slot(step_)].for_warp(this->warp_);
  }

  ATTENTILE_DEVICE Shown shown_keys(const Header& header) const {
    return Shared::shown_keys(parameters_.inputs.geometry, work(round_), header, group_);
  }

  ATTENTILE_DEVICE void pass_over(uint32_t step) { shared_.pass_over(step, bias_step_); }

  ATTENTILE_DEVICE void begin(Scores& scores, const Header& header) {
    if constexpr (Shared::kDrops) dropout_.begin(modifiers(), work(round_).rows_of(group_));
    const float scale =
        to_logits(scores, header, this->template finish_scores<0>(scores, header), false);
    softmax_.begin(scores, scale, this->weights_);
    if constexpr (kTriesPolynomial) {
      mild_ = __all_sync(kWholeWarp, fmaxf(softmax_.reference(0), softmax_.reference(1)) <
                                         parameters_.polynomial.largest_reference);
    }
    drop(this->weights_);
  }

  template <typename Await>
  ATTENTILE_DEVICE void weigh(Scores& scores, const Header& header, const Shown& shown,
                              Weights& weights, Await await_output) {
    const auto finish = [&] { drop(weights); };
    if constexpr (kTriesPolynomial) {
      if (mild_ && !header.is_edge() && softmax_.settled()) [[likely]] {
        mild_ = softmax_.attempt(scores, MildlyCapped(parameters_.polynomial), weights, finish);
        if (mild_) [[likely]]
          return await_output();
      }
    }
    this->exponentiate(scores, to_logits(scores, header, shown, softmax_.settled()), weights,
                       await_output, finish);
  }

  ATTENTILE_DEVICE void drop(Weights& weights) const {
    if constexpr (Shared::kDrops) {
      if (Shared::kModified && modifiers().dropout_seed == nullptr) return;
      dropout_.apply(weights, modifiers().dropout, shared_.dropout_keys(step_ - 1));
    }
  }

  // Returns the factor that is still missing. `settled` rows have met a logit of ordinary size,
  // which outweighs any key whose product overflowed.
  ATTENTILE_DEVICE float to_logits(Scores& scores, const Header& header, const Shown& shown,
                                   bool settled) {
    if constexpr (Shared::kModified) {
      scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, modifiers().scale); });
      if (!settled) [[unlikely]]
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

  // It has few branches, which are slow in code that runs seldom.
  ATTENTILE_DEVICE void store_results(uint32_t round) {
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
      this->rescale_output({results[0].factor, results[1].factor});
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

  const ForwardParameters& parameters_;
  uint32_t bias_step_ = 0;
  RowDropout dropout_;
  bool mild_;  // the warp's logits have so far been within the reach of softcap's polynomial
};

// The whole of a kernel. `inputs` are what the pipeline's loaders take.
template <typename Element, typename Shared, typename Inputs>
ATTENTILE_DEVICE void run_forward(const ForwardParameters& parameters, const Inputs& inputs) {
  Shared& shared = dynamic_shared_memory<Shared>();
  Shared::Roles::run(
      shared,
      [&](int warp) {
        if constexpr (Shared::kStagesResults) {
          if (warp == Shared::kRowWarp)
            return exchange_rows(shared, parameters.inputs.maps.q, parameters.results);
        }
        shared.load(inputs, warp);
      },
      [&](int warp) { ForwardConsumer<Element, Shared>(shared, parameters, warp).run(); });
}

}  // namespace attentile::cuda::hopper
