// The queries' gradient alone: dQ = scale * dS K, where dS = P * (dO V^T - delta). A block owns its
// queries, so the result is the same on every run and needs no float32 copy in global memory; the
// price is that P and dS are computed a second time.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/kept_weights.cuh"
#include "attention/hopper/query_major.cuh"
#include "attention/hopper/row_terms.cuh"

namespace attentile::cuda::hopper {

struct QueryGradientParameters {
  QueryMajorInputs inputs;
  ResultRows grad_q;
};

// From S to what turns dP - delta into dS: P, times the derivative of any softcap.
template <typename Element, typename Shared>
ATTENTILE_DEVICE void weigh_for_gradient(typename Shared::Scores& scores, Shared& shared,
                                         const QueryMajorInputs& inputs,
                                         const typename Shared::Work& work,
                                         const typename Shared::Header& header,
                                         const RowTerms& terms, int group, uint32_t& bias_step) {
  const ScoreModifiers& modifiers = inputs.modifiers;
  const auto weight = [&](float score, float factor, int r) {
    return fast_exp2(fmaf(score, factor * kLog2E, terms.shift[r]));
  };
  const bool edge = header.is_edge() ||
                    __any_sync(kWholeWarp, terms.reference[0] != 0 || terms.reference[1] != 0);
  const bool adds_terms =
      Shared::kModified && (modifiers.alibi_slopes.present() || (header.flags & kTileBiased) != 0);
  if (edge || adds_terms) {
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, modifiers.scale); });
    SoftcapTile<Shared::kKeys> softcap;
    if constexpr (Shared::kModified) {
      expose_overflow(scores, modifiers);
      shared.template modify<Element>(scores, softcap, inputs, work, header, group, bias_step);
    }
    if (edge) {
      scores.for_each([&](float& logit, int r, int) { logit -= terms.reference[r]; });
      Shared::shown_keys(inputs.geometry, work, header, group).hide_others(scores);
    }
    scores.for_each([&](float& logit, int r, int) { logit = weight(logit, 1, r); });
    if constexpr (Shared::kNonlinear) softcap.differentiate(scores, modifiers);
  } else if (Shared::kNonlinear && modifiers.softcap.present()) {
    scores.for_each([&](float& score, int r, int) {
      const float tangent = modifiers.softcap.quick_tangent(score, modifiers.scale);
      score = weight(tangent, modifiers.softcap.cap, r) * Softcap::derivative(tangent);
    });
  } else {
    scores.for_each([&](float& score, int r, int) { score = weight(score, modifiers.scale, r); });
  }
}

template <typename Element, typename Shared>
ATTENTILE_DEVICE void sum_query_gradient(Shared& shared, const QueryGradientParameters& parameters,
                                         int warp) {
  const int group = warp / kGroupWarps;
  constexpr int kKeys = Shared::kKeys;
  const ScoreModifiers& modifiers = parameters.inputs.modifiers;
  const bool drops = Shared::kNonlinear && modifiers.dropout_seed != nullptr;
  uint32_t step = 0;
  uint32_t bias_step = 0;
  const auto skip_tiles = [&](int count) {
#pragma unroll 1
    for (; count > 0; --count) {
      shared.key_ring.wait(step);
      shared.pass_over(step++, bias_step);
    }
  };
  for (uint32_t round = 0;; ++round) {
    const auto& work = shared.works[shared.work_ring.wait(round)];
    const int tiles = warp_uniform(work.steps);
    if (tiles == 0) return;
    const Range<int> own = work.own_tiles[group];
    const int tiles_after = tiles - warp_uniform(own.end);
    int tiles_left = warp_uniform(own.end - own.begin);
    skip_tiles(warp_uniform(own.begin));
    const RowTerms terms(parameters.inputs, work.rows_of(group));
    const QueryDropout dropout =
        drops ? QueryDropout(modifiers, work.rows_of(group)) : QueryDropout();
    Accumulator<Shared::kKeyFeatures> grad_q;
    grad_q.clear();
    shared.row_rings[group].wait(round);

    for (; tiles_left > 0; --tiles_left, ++step) {
      Accumulator<kKeys> weights;
      Accumulator<kKeys> grad_scores;
      const int slot = shared.key_ring.wait(step);
      start_product<Element>(weights, Into::overwrite, shared.queries[group].over_columns(),
                             shared.keys[slot].over_columns());
      start_product<Element>(grad_scores, Into::overwrite, shared.grad_out[group].over_columns(),
                             shared.values[shared.value_ring.wait(step)].over_columns());

      const auto header = shared.headers[slot].for_warp(warp);
      KeptWeights kept;
      if (drops) kept.draw(modifiers.dropout, dropout, header.first_key);
      weights.template finish<1>();
      weigh_for_gradient<Element>(weights, shared, parameters.inputs, work, header, terms, group,
                                  bias_step);
      hold_back_wait(weights, shared.value_ring, step);

      grad_scores.finish();
      shared.value_ring.release(step);
      if (tiles_left == 1) shared.row_rings[group].release(round);
      if constexpr (Shared::kNonlinear) {
        if (drops) kept.apply(grad_scores, modifiers.dropout.gain);
      }
      grad_scores.for_each([&](float& gradient, int r, int column) {
        gradient = weights.at(r, column) * (gradient - terms.delta[r]);
      });
      Fragments<Element, kKeys> rounded;
      rounded.round_from(grad_scores);
      start_product<Element>(grad_q, Into::add, rounded, shared.keys[slot].over_rows());
      grad_q.finish();
      shared.key_ring.release(step);
    }

    skip_tiles(tiles_after);
    const RowSpan rows = work.tokens_of(group);
    const Range<int>* const visible = work.visible + group * kGroupRows + thread_row(0);
    clear_rows(grad_q, visible[0].empty(), visible[8].empty());
    __syncwarp();
    shared.work_ring.release(round);
    store_rows<Element>(parameters.grad_q, rows, grad_q, {modifiers.scale, modifiers.scale});
  }
}

// The whole of a kernel. `inputs` are what the pipeline's loaders take.
template <typename Element, typename Shared, typename Inputs>
ATTENTILE_DEVICE void run_query_gradient(const QueryGradientParameters& parameters,
                                         const Inputs& inputs) {
  Shared& shared = dynamic_shared_memory<Shared>();
  let_next_kernel_start();
  Shared::Roles::run(
      shared, [&](int warp) { shared.load(inputs, warp); },
      [&](int warp) { sum_query_gradient<Element>(shared, parameters, warp); });
}

}  // namespace attentile::cuda::hopper
