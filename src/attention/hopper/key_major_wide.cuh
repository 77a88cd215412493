// dK and dV where a warpgroup has registers for only one of them, or a tile can have only 64 keys.
// Both groups work on the same keys. The first computes S, P and dV, and hands P to the second,
// which computes dP, dS and dK.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/kept_weights.cuh"
#include "attention/hopper/key_major_scores.cuh"

namespace attentile::cuda::hopper {

// The conditional operator, for operands of different types.
template <bool kFirst, typename First, typename Second>
ATTENTILE_DEVICE auto& either(First& first, Second& second) {
  if constexpr (kFirst) {
    return first;
  } else {
    return second;
  }
}

// In its turn at the tensor cores a group adds one step to its gradient, and starts the first
// product of the next step, which may belong to the next work.
template <typename Element, typename Shared, bool kForKeys>
class WideConsumer {
 public:
  ATTENTILE_DEVICE WideConsumer(Shared& shared, const KeyMajorInputs& inputs)
      : shared_(shared), inputs_(inputs), turns_(kForKeys) {}

  ATTENTILE_DEVICE void run() {
    begin_work();
    if (steps_left_ == 0) return;
    if (kStrict) turns_.wait();
    start_scores();
    if (kStrict) turns_.pass();
    finish_scores();
    for (bool first = true; steps_left_ > 0;) {
      const bool last = --steps_left_ == 0;
      if (last) kept_ring().release(round_);
      kForKeys ? find_grad_scores() : find_weights();
      if (kStrict) turns_.wait();
      start_product<Element>(gradient_, first ? Into::overwrite : Into::add, rounded_,
                             second_operand().over_rows());
      ++step_;
      if (last) {
        ++round_;
        begin_work();
      }
      if constexpr (kForKeys && kStrict) finish_gradient<0>();
      // After the block's last step this is garbage: a way out here would serialise wgmma.
      start_scores();
      if (kStrict) turns_.pass();
      if constexpr (!kForKeys || !kStrict) finish_gradient<1>();
      finish_scores();
      if (last) store_result();
      first = last;
    }
  }

 private:
  static constexpr int kQueries = Shared::kQueries;
  // With only two slots for Q, the groups must keep a strict order for each to come free in time
  // for the next load. With more they are faster left alone.
  static constexpr bool kStrict = Shared::kTiles.query_stages == 2;

  using Scores = Accumulator<kQueries>;

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return inputs_.modifiers; }
  ATTENTILE_DEVICE bool drops() const {
    return Shared::kNonlinear && inputs_.dropout_rows != nullptr;
  }

  // The first product takes K and Q, or else V and dO. The second takes the other streamed tile.
  ATTENTILE_DEVICE auto& kept_ring() { return kForKeys ? shared_.value_ring : shared_.key_ring; }
  ATTENTILE_DEVICE auto& first_ring() {
    return either<kForKeys>(shared_.grad_out_ring, shared_.query_ring);
  }
  ATTENTILE_DEVICE auto& second_ring() {
    return either<kForKeys>(shared_.query_ring, shared_.grad_out_ring);
  }
  ATTENTILE_DEVICE auto& kept() { return either<kForKeys>(shared_.values[0], shared_.keys[0]); }
  template <bool kGradient>
  ATTENTILE_DEVICE auto& streamed() {
    const int slot = either<kGradient>(shared_.grad_out_ring, shared_.query_ring).slot(step_);
    return either<kGradient>(shared_.grad_out, shared_.queries)[slot];
  }
  ATTENTILE_DEVICE auto& second_operand() { return streamed<!kForKeys>(); }
  ATTENTILE_DEVICE const auto& work(uint32_t round) const {
    return shared_.works[shared_.work_ring.slot(round)];
  }
  ATTENTILE_DEVICE KeyMajorScores<kQueries> scores() const {
    const int slot = shared_.query_ring.slot(step_);
    return {shared_.headers[slot], shared_.blocks[slot], work(round_).item,
            work(round_).keys.begin};
  }

  ATTENTILE_DEVICE void begin_work() {
    shared_.work_ring.wait(round_);
    steps_left_ = warp_uniform(work(round_).steps);
    if (steps_left_ > 0) kept_ring().wait(round_);
  }

  ATTENTILE_DEVICE void start_scores() {
    if (steps_left_ > 0) first_ring().wait(step_);
    start_product<Element>(scores_, Into::overwrite, kept().over_columns(),
                           streamed<kForKeys>().over_columns());
  }

  template <int kStartedLater>
  ATTENTILE_DEVICE void finish_gradient() {
    gradient_.template finish<kStartedLater>();
    second_ring().release(step_ - 1);
  }

  ATTENTILE_DEVICE void finish_scores() {
    if (!kForKeys && drops() && steps_left_ > 0) {
      kept_weights_.draw(modifiers().dropout, inputs_.dropout_rows, scores().header.first_block,
                         scores().first_key);
    }
    scores_.finish();
  }

  // Turns S into P, and returns P times the derivative of any softcap.
  ATTENTILE_DEVICE Scores weigh(bool edge) {
    const KeyMajorScores<kQueries> tile = scores();
    Scores factors;
    if (Shared::kModified && (edge || modifiers().alibi_slopes.present())) {
      if (tile.has_blind_queries()) tile.zero_blind_columns(scores_);
      SoftcapTile<kQueries> softcap;
      tile.template to_weights<true>(scores_, inputs_, edge, [&] {
        softcap.apply(scores_, modifiers());
        apply_alibi<true>(scores_, modifiers(), inputs_.geometry,
                          {tile.item, tile.header.head, tile.header.first_query, tile.first_key});
      });
      factors = scores_;
      softcap.differentiate(factors, modifiers());
    } else if (Shared::kNonlinear && modifiers().softcap.present()) {
      const Softcap& softcap = modifiers().softcap;
      scores_.for_each([&](float& score, int r, int column) {
        const float tangent = softcap.quick_tangent(score, modifiers().scale);
        const float shift = entry(&QueryBlock::shift, tile.blocks, column);
        score = fast_exp2(fmaf(tangent, softcap.cap * kLog2E, shift));
        factors.at(r, column) = score * Softcap::derivative(tangent);
      });
    } else {
      tile.template to_weights<false>(scores_, inputs_, !Shared::kModified && edge, [] {});
      factors = scores_;
    }
    return factors;
  }

  ATTENTILE_DEVICE void find_weights() {
    const bool edge = scores().is_edge();
    Scores factors = weigh(edge);
    if (drops()) {
      // No factor is negative, so its sign can tell the other group that the weight is dropped.
      scores_.for_each([&](float& weight, int r, int column) {
        if (kept_weights_.at(r, column)) return;
        weight *= 0;
        factors.at(r, column) *= -1;
      });
    }
    shared_.weights[shared_.exchange_ring.acquire(step_)].write(factors);
    shared_.exchange_ring.publish(step_);
    rounded_.round_from(scores_);
    second_ring().wait(step_);
    if (edge && scores().has_blind_queries()) [[unlikely]]
      scores().zero_blind_rows(kForKeys, second_operand());
    __syncwarp();
    first_ring().release(step_);
  }

  ATTENTILE_DEVICE void find_grad_scores() {
    first_ring().release(step_);
    second_ring().wait(step_);
    if (scores().has_blind_queries()) [[unlikely]] {
      scores().zero_blind_rows(kForKeys, second_operand());
      scores().zero_blind_columns(scores_);
    }
    const Scores factors = shared_.weights[shared_.exchange_ring.wait(step_)].read();
    if (drops()) {
      scores_.for_each([&](float& gradient, int r, int column) {
        const float factor = factors.at(r, column);
        const float delta = entry(&QueryBlock::delta, scores().blocks, column);
        gradient =
            fabsf(factor) * fmaf(gradient, factor > 0 ? modifiers().dropout.gain : 0, -delta);
      });
    } else {
      scores().differentiate(scores_, factors);
    }
    rounded_.round_from(scores_);
    rounded_.pin_all();
    __syncwarp();
    shared_.exchange_ring.release(step_);
  }

  // That of the work before this one.
  ATTENTILE_DEVICE void store_result() {
    const auto& done = work(round_ - 1);
    const RowSpan rows{done.item, done.head_group, done.key_origin + done.keys.begin,
                       done.keys.size()};
    __syncwarp();
    shared_.work_ring.release(round_ - 1);
    const ResultRows& target = kForKeys ? inputs_.grad_k : inputs_.grad_v;
    const float factor = kForKeys ? modifiers().scale : drops() ? modifiers().dropout.gain : 1;
    if (target.present()) store_rows<Element>(target, rows, gradient_, {factor, factor});
  }

  Shared& shared_;
  const KeyMajorInputs& inputs_;
  Turns<KeyMajorTiles::kGroups> turns_;

  uint32_t round_ = 0;  // work items before this one
  uint32_t step_ = 0;   // query tiles before this one, in all rounds
  int steps_left_;

  KeptWeights kept_weights_;
  Scores scores_;
  Fragments<Element, kQueries> rounded_;
  Accumulator<kForKeys ? Shared::kFeatures : Shared::kTiles.value_features> gradient_;
};

// The whole of a kernel.
template <typename Element, typename Shared>
ATTENTILE_DEVICE void run_key_major_wide(const typename Shared::Inputs& inputs) {
  Shared& shared = dynamic_shared_memory<Shared>();
  Shared::Roles::run(
      shared, [&](int warp) { shared.load(inputs, warp); },
      [&](int warp) {
        if (warp < kGroupWarps) {
          WideConsumer<Element, Shared, false>(shared, inputs).run();
        } else {
          WideConsumer<Element, Shared, true>(shared, inputs).run();
        }
      });
}

}  // namespace attentile::cuda::hopper
