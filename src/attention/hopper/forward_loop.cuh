// The main loop of a forward kernel's consumer, for dense calls and for those over a cache.
#pragma once

#include "attention/gpu/speculative_softmax.cuh"
#include "attention/hopper/query_major.cuh"

namespace attentile::cuda::hopper {

// One warpgroup, with 64 rows of each tile. It multiplies the last weights by V and the queries by
// the next keys in one go, and then takes the softmax while other groups use the tensor cores.
//
// The Consumer derives from this, and knows what the rows are. It has:
//   own_header(), shown_keys(header): what this step's tile of keys needs besides the products
//   begin(scores, header): the first weights of a work item, from scores that are under way
//   weigh(scores, header, shown, weights, await_output): the later ones
//   prepare_queries(), see_copies(): called when the queries, or a tile, have landed
//   pass_over(step), store_results(round)
template <typename Consumer, typename Element, typename Shared>
class ForwardLoop {
 public:
  ATTENTILE_DEVICE void run() {
    for (Share share = await_work(); share.own > 0; share = await_work()) {
      skip_tiles(share.before);
      // Where no tile is skipped, the loop runs on into the next work, so that the tensor cores
      // are busy while results are stored.
      int after = 0;
      bool follows = false;
      do {
        shared_.row_rings[group_].wait(round_);
        self().prepare_queries();
        end_step_ = step_ + share.own;
        take_first_tile(follows);
        take_other_tiles();
        ++round_;
        follows = true;
        after = share.after;
      } while (after == 0 && (share = await_work()).own > 0 && share.before == 0);

      shared_.value_ring.wait(step_ - 1);
      self().see_copies();
      start_output(weights_);
      finish_output<0>(step_ - 1);
      skip_tiles(after);
      self().store_results(round_ - 1);
    }
  }

 protected:
  using Scores = Accumulator<Shared::kKeys>;
  using Weights = Fragments<Element, Shared::kKeys>;

  ATTENTILE_DEVICE ForwardLoop(Shared& shared, int warp)
      : shared_(shared), warp_(warp), group_(warp / kGroupWarps), turns_(group_) {}

  ATTENTILE_DEVICE const auto& work(uint32_t round) const {
    return shared_.works[shared_.work_ring.slot(round)];
  }

  // The result is for edge tiles only.
  template <int kStartedLater, typename Header>
  ATTENTILE_DEVICE auto finish_scores(Scores& scores, const Header& header) {
    decltype(self().shown_keys(header)) shown;
    if (header.is_edge()) [[unlikely]]
      shown = self().shown_keys(header);
    scores.template finish<kStartedLater>();
    release(shared_.key_ring, step_++);
    if (!Shared::kStagesResults && step_ == end_step_) release(shared_.row_rings[group_], round_);
    return shown;
  }

  // From logits that lack the factor `scale` to weights. It calls await_output() once, and finish()
  // whenever it has written the weights.
  template <typename Await, typename Finish>
  ATTENTILE_DEVICE void exponentiate(Scores& scores, float scale, Weights& weights,
                                     Await await_output, Finish finish) {
    if (softmax_.attempt(scores, Scaled{scale * kLog2E}, weights, finish)) [[likely]]
      return await_output();
    softmax_.update(scores, scale, weights, [&](const float(&factors)[kThreadRows]) {
      await_output();
      rescale_output(factors);
    });
    finish();
  }

  ATTENTILE_DEVICE void rescale_output(const float (&factors)[kThreadRows]) {
    output_.for_each([&](float& value, int r, int) { value *= factors[r]; });
  }

  Shared& shared_;
  const int warp_;
  const int group_;

  uint32_t round_ = 0;  // work items begun before this one
  uint32_t step_ = 0;   // key tiles whose scores are done or skipped, in all rounds

  Weights weights_;
  Accumulator<Shared::kValueFeatures> output_;
  // With few features, searching every tile costs more than the failures do.
  SpeculativeSoftmax<Element, (Shared::kKeyFeatures > 64)> softmax_;

 private:
  // How many key tiles of a work item this warpgroup skips, takes, and skips again. If it takes
  // none, the block's work is over.
  struct Share {
    int before;
    int own;
    int after;
  };

  ATTENTILE_DEVICE Consumer& self() { return static_cast<Consumer&>(*this); }

  ATTENTILE_DEVICE Share await_work() {
    shared_.work_ring.wait(round_);
    const int tiles = warp_uniform(work(round_).steps);
    const Range<int> own = work(round_).own_tiles[group_];
    const int begin = warp_uniform(own.begin);
    const int end = warp_uniform(own.end);
    return {begin, tiles == 0 ? 0 : end - begin, tiles - end};
  }

  ATTENTILE_DEVICE void await_keys() {
    shared_.key_ring.wait(step_);
    self().see_copies();
    turns_.wait();
  }

  ATTENTILE_DEVICE void skip_tiles(int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      await_keys();
      turns_.pass();
      self().pass_over(step_++);
    }
  }

  // If it `follows` other work, that has a last product to go.
  ATTENTILE_DEVICE void take_first_tile(bool follows) {
    Scores scores;
    if (follows) shared_.value_ring.wait(step_ - 1);
    await_keys();
    if (follows) start_output(weights_);
    start_scores(scores);
    turns_.pass();
    const auto header = self().own_header();
    output_.template finish<1>();
    if (follows) {
      release(shared_.value_ring, step_ - 1);
      self().store_results(round_ - 1);
    }
    self().begin(scores, header);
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
    await_keys();
    start_output(weights_);
    start_scores(scores);
    turns_.pass();
    const auto header = self().own_header();
    finish_output<1>(step_ - 1);
    self().weigh(scores, header, finish_scores<0>(scores, header), weights_, [] {});
  }

  // Two warpgroups cannot keep the tensor cores busy like that, but they have the registers for a
  // second set of weights. Their softmax also runs under their own product with V.
  ATTENTILE_DEVICE void take_tile_overlapped(Weights& last_weights, Weights& weights) {
    Scores scores;
    await_keys();
    start_scores(scores);
    shared_.value_ring.wait(step_ - 1);
    const auto header = self().own_header();
    start_output(last_weights);
    turns_.pass();
    self().weigh(scores, header, finish_scores<1>(scores, header), weights,
                 [&] { finish_output<0>(step_ - 2); });
  }

  // Given a plain copy, ptxas 13.0 puts both sets in the same registers, and overwrites them under
  // a running product. It cannot know that the grid has one axis.
  ATTENTILE_DEVICE void copy_weights(const Weights& source) {
#pragma unroll
    for (int i = 0; i < Shared::kKeys / 4; ++i) weights_.words[i] = source.words[i] + blockIdx.y;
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

  const Turns<Shared::kGroups> turns_;
  uint32_t end_step_ = 0;  // of this warpgroup's own tiles in this round
};

}  // namespace attentile::cuda::hopper
