// The keys' and values' gradients: dV = P^T dO and dK = scale * dS^T Q, where
// dS = P * (dO V^T - delta). P and dS are computed transposed, so that they feed these products
// straight from registers. If dQ = scale * dS K is wanted too, dS also passes through shared
// memory.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/key_major_sums.cuh"
#include "attention/hopper/key_major_weights.cuh"

namespace attentile::cuda::hopper {

template <typename Inputs>
struct KeyMajorParameters {
  Inputs inputs;
  QuerySums query_sums;
  SumUpkeep upkeep;
};

// One warpgroup, with 64 keys of each tile. A step has two halves. In the first a group computes S
// and dP, and from them P and dS. In the second, which the groups take in turns, it adds to dK and
// dV, and computes dQ for the step before, since that needs both groups' dS.
template <typename Element, typename Shared>
class KeyMajorConsumer {
  using Parameters = KeyMajorParameters<typename Shared::Inputs>;

 public:
  ATTENTILE_DEVICE KeyMajorConsumer(Shared& shared, const Parameters& parameters, int group)
      : shared_(shared),
        parameters_(parameters),
        group_(group),
        turns_(group_),
        tile_(shared, parameters.inputs, group_) {}

  ATTENTILE_DEVICE void run() {
    for (;; ++round_) {
      shared_.work_ring.wait(round_);
      const int steps = warp_uniform(work().steps);
      if (steps == 0) break;
      first_key_ = warp_uniform(work().keys.begin) + first_row();
      shared_.key_ring.wait(round_);
      shared_.query_ring.wait(step_);
      for (int left = steps; left > 0; --left, ++step_) {
        find_weights(left == steps, left == 1);
        add_gradients(left == steps, left == 1);
      }
      store_results();
    }
    if constexpr (kDQ) {
      if (step_ > 0) add_last_query_gradient();
    }
  }

 private:
  static constexpr bool kDQ = Shared::kDQ;
  using Gradient = Accumulator<Shared::kFeatures>;

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return parameters_.inputs.modifiers; }
  ATTENTILE_DEVICE const auto& work() const {
    return shared_.works[shared_.work_ring.slot(round_)];
  }
  ATTENTILE_DEVICE const auto& keys(uint32_t round) const {
    return shared_.keys[shared_.key_ring.slot(round)];
  }
  ATTENTILE_DEVICE const auto& queries() const {
    return shared_.queries[shared_.query_ring.slot(step_)];
  }
  ATTENTILE_DEVICE const auto& grad_out() const {
    return shared_.grad_out[shared_.grad_out_ring.slot(step_)];
  }
  ATTENTILE_DEVICE int own_block() const { return Shared::summed_block(group_); }
  ATTENTILE_DEVICE int own_panel() const { return Shared::summed_panel(group_); }
  ATTENTILE_DEVICE int first_row() const { return group_ * kGroupRows; }

  ATTENTILE_DEVICE void find_weights(bool first, bool last) {
    const auto ahead = tile_.read_ahead(step_);
    start_product<Element>(tile_.scores, Into::overwrite, keys(round_).over_columns(first_row()),
                           queries().over_columns());
    if (!kDQ && !first) pass_turn();
    shared_.grad_out_ring.wait(step_);
    if (first) shared_.value_ring.wait(round_);
    start_product<Element>(tile_.grad_scores, Into::overwrite,
                           shared_.values[0].over_columns(first_row()), grad_out().over_columns());
    tile_.find(ahead, work().item, first_key_, step_);
    if (!last) return;
    if constexpr (!kDQ) shared_.key_ring.release(round_);
    shared_.value_ring.release(round_);
  }

  // A turn is passed only after the group has read the last step's dS and written this one's. That
  // alone keeps the two slots of dS in order.
  ATTENTILE_DEVICE void add_gradients(bool first, bool last) {
    const Into into = first ? Into::overwrite : Into::add;
    QuerySums::Tile grad_q;
    turns_.wait();
    if constexpr (kDQ) start_query_gradient(grad_q, first ? round_ - 1 : round_);
    start_product<Element>(grad_k_, into, tile_.rounded_grad_scores, queries().over_rows());
    if constexpr (kDQ) {
      // These stores run under dK, which leaves shared memory the most time.
      tile_.rounded_grad_scores.store(shared_.grad_scores[step_ % 2], first_row());
      shared_.exchange_ring.acquire(2 * step_ + group_);
      grad_q.template finish<1>();
      if (first && step_ > 0) shared_.key_ring.release(round_ - 1);
      stage(grad_q);
    }
    start_product<Element>(grad_v_, into, tile_.rounded_weights, grad_out().over_rows());
    // Without dQ a turn would be too short to keep the groups apart, so it takes in the next S.
    if (kDQ || last) pass_turn();
    grad_k_.template finish<1>();
    shared_.query_ring.release(step_);
    if (!last) shared_.query_ring.wait(step_ + 1);
    grad_v_.finish();
    shared_.grad_out_ring.release(step_);
  }

  // For the step before step_; in a block's first step the result is garbage that nobody adds.
  ATTENTILE_DEVICE void start_query_gradient(QuerySums::Tile& grad_q, uint32_t round) {
    static_assert(Shared::kBlocks * Shared::KeyTile::kPanels == Shared::kGroups);
    start_product<Element>(grad_q, Into::overwrite,
                           shared_.grad_scores[(step_ - 1) % 2].over_rows(own_block()),
                           keys(round).over_rows(own_panel()));
  }

  ATTENTILE_DEVICE void stage(const QuerySums::Tile& grad_q) {
    parameters_.query_sums.template stage<Shared::kFeatures>(grad_q, own_panel(),
                                                             shared_.outgoing[group_]);
  }

  ATTENTILE_DEVICE void pass_turn() {
    if constexpr (kDQ) fence_shared_writes();
    turns_.pass();
    if constexpr (kDQ) shared_.exchange_ring.publish(2 * step_ + group_);
  }

  ATTENTILE_DEVICE void add_last_query_gradient() {
    QuerySums::Tile grad_q;
    turns_.wait();
    start_query_gradient(grad_q, round_ - 1);
    shared_.exchange_ring.acquire(2 * step_ + group_);
    grad_q.finish();
    stage(grad_q);
    pass_turn();
  }

  ATTENTILE_DEVICE void store_results() {
    const auto& done = work();
    const int first = done.keys.begin + first_row();
    const RowSpan rows{done.item, done.head_group, done.key_origin + first, done.keys.end - first};
    __syncwarp();
    shared_.work_ring.release(round_);
    store(parameters_.inputs.grad_k, rows, grad_k_, modifiers().scale);
    store(parameters_.inputs.grad_v, rows, grad_v_, modifiers().dropout.gain);
  }

  static ATTENTILE_DEVICE void store(const ResultRows& target, const RowSpan& rows,
                                     const Gradient& gradient, float factor) {
    if (!target.present()) return;
    Accumulator<round_up(Shared::kFeatures, 32)> padded;
    padded.for_each([&](float& value, int r, int column) {
      value = column < Shared::kFeatures ? gradient.at(r, column) : 0;
    });
    store_rows<Element>(target, rows, padded, {factor, factor});
  }

  Shared& shared_;
  const Parameters& parameters_;
  const int group_;
  Turns<Shared::kGroups> turns_;

  uint32_t round_ = 0;  // work items before this one
  uint32_t step_ = 0;   // query tiles before this one, in all rounds
  int first_key_;       // of this group

  KeyMajorWeights<Element, Shared> tile_;
  Gradient grad_k_;
  Gradient grad_v_;
};

// The whole of a kernel.
template <typename Element, typename Shared>
ATTENTILE_DEVICE void run_key_major(const KeyMajorParameters<typename Shared::Inputs>& parameters) {
  Shared& shared = dynamic_shared_memory<Shared>();
  Shared::Roles::run(
      shared,
      [&](int warp) {
        if constexpr (!Shared::kDQ) {
          shared.load(parameters.inputs, warp);
        } else if (warp == kGroupWarps - 1) {
          add_query_gradients(shared, parameters.query_sums, parameters.upkeep);
        } else if constexpr (Shared::kTiles.has_upkeep()) {
          shared.load(parameters.inputs, warp,
                      SumChores<Element, Shared>{shared, parameters.upkeep});
        } else {
          shared.load(parameters.inputs, warp);
        }
      },
      [&](int warp) {
        KeyMajorConsumer<Element, Shared>(shared, parameters, warp / kGroupWarps).run();
      });
}

}  // namespace attentile::cuda::hopper
