// The warpgroup that multiplies the queries by the keys, and turns the scores into weights.
#pragma once

#include "attention/gpu/modifiers.cuh"
#include "attention/gpu/speculative_softmax.cuh"
#include "attention/hopper/latent/block.cuh"

namespace attentile::cuda::hopper::latent {

template <typename Element, typename Call>
class Scorer {
 public:
  ATTENTILE_DEVICE Scorer(const Call& call, Block& block) : call_(call), block_(block) {}

  ATTENTILE_DEVICE void run() {
    block_.follow_work([&](Work& work, uint32_t) { attend(work); });
  }

 private:
  using Scores = Accumulator<kKeys>;
  using Queries = Fragments<Element, kHalfColumns>;
  // To foresee from the first tile would make a row's bits depend on where its team starts.
  using Softmax = SpeculativeSoftmax<Element, /*kForesees=*/false>;
  static constexpr int kBarrierId = 1;

  ATTENTILE_DEVICE void attend(Work& work) {
    Queries queries;
    take_queries(queries);
    Softmax softmax;
    // Shared memory is slow to answer while products run, so the loop asks it for nothing.
    const int last = warp_uniform(work.first_key + (work.steps - 1) * kKeys);
    const Range<int> plain{warp_uniform(work.common.begin),
                           call_.modified ? 0 : warp_uniform(work.common.end)};
    const float plain_scale = work.scale;
    int held = -1;  // the tile that the back's summer has yet to add
    bool landed = false;
    bool saw_listed_key = false;
#pragma unroll 1
    for (int first_key = warp_uniform(work.first_key); first_key <= last; first_key += kKeys) {
      const int tile = tiles_.take().slot;
      const bool gathered =
          !call_.float8 && (call_.plan.box_rows == 0 || held < 0 || first_key == last);
      Scores scores;
      const int front = wait_for_half(gathered, landed);
      start_product<Element>(scores, Into::overwrite, queries, block_.halves[front].over_columns());
      const uint64_t seen = Call::kListed ? block_.seen[tile] : 0;
      finish_scores(scores, front, tile, held);
      if constexpr (Call::kListed) {
        if (first_key == last) arrive_as_warp(block_.queries_read);  // a softmax's time sooner
      }
      landed = has_ended(block_.full[halves_.slot], halves_.parity);
      float scale = plain_scale;
      if constexpr (Call::kListed) {
        saw_listed_key |= seen != 0;
        if (call_.modified || ~seen != 0) [[unlikely]]
          scale = make_listed_logits(scores, work, seen);
      } else if (!plain.covers(first_key, kKeys)) [[unlikely]] {
        scale = make_logits(scores, work, first_key);
      }
      send_weights(softmax, scores, scale, tile, held < 0);
      held = tile;
    }
    if constexpr (!Call::kListed) arrive_as_warp(block_.queries_read);
    arrive_as_warp(block_.back_due[held]);
    finish_rows(work, softmax, saw_listed_key);
  }

  // Threads' copies reach the tensor cores only through a fence.
  ATTENTILE_DEVICE int wait_for_half(bool gathered, bool landed = false) {
    const auto [slot, parity] = halves_.take();
    if (!landed) block_.full[slot].wait(parity);
    if (gathered) fence_shared_writes();
    return slot;
  }

  ATTENTILE_DEVICE void take_queries(Queries& queries) {
    const int slot = wait_for_half(false);
    load_fragments(queries, block_.halves[slot]);
    queries.pin_all();
    fence_shared_writes();
    __syncwarp();
    block_.release_half(slot, call_.plan.cluster);
  }

  // The back's product with the weights before is held until these products end, so that the
  // tensor cores have work during the softmax.
  ATTENTILE_DEVICE void finish_scores(Scores& scores, int front, int tile, int held) {
    const int back = wait_for_half(held < 0);
    start_product<Element>(scores, Into::add, block_.query_tail.over_columns(),
                           block_.tails[tile].over_columns());
    start_product<Element>(scores, Into::add, block_.query_back.over_columns(),
                           block_.halves[back].over_columns());
    // No warp may write weights over the tail while another still reads it.
    wgmma_wait<1>();
    named_barrier_sync(kBarrierId, kGroupThreads);
    if (held >= 0 && lane_index() == 0) block_.back_due[held].arrive();
    if constexpr (Call::kOwnValues) arrive_as_warp(block_.empty[front]);
    scores.finish();
    if constexpr (Call::kOwnValues) {
      arrive_as_warp(block_.empty[back]);
      for (int half = 0; half < 2; ++half) halves_.take();  // which only the summers read
    }
  }

  // Returns the scale that is still to be applied.
  ATTENTILE_DEVICE float make_logits(Scores& scores, const Work& work, int first_key) const {
    if (call_.modified) modify(scores, work, first_key);
    if (!work.common.covers(first_key, kKeys)) hide(scores, work, first_key);
    return call_.modified ? 1 : work.scale;
  }

  ATTENTILE_DEVICE float make_listed_logits(Scores& scores, const Work& work, uint64_t seen) const {
    if (call_.modified) scale_and_cap(scores, work);
    scores.for_each(
        [&](float& score, int, int column) { score = sees(seen, column) ? score : -kInfinity; });
    return call_.modified ? 1 : work.scale;
  }

  ATTENTILE_DEVICE void scale_and_cap(Scores& scores, const Work& work) const {
    const ScoreModifiers& modifiers = call_.modifiers;
    const float scale = work.scale;
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, scale); });
    if (modifiers.softcap.present()) {
      scores.for_each(
          [&](float& score, int, int) { score = modifiers.softcap.apply_quickly(score).logit; });
    }
  }

  ATTENTILE_DEVICE void modify(Scores& scores, const Work& work, int first_key) const {
    const ScoreModifiers& modifiers = call_.modifiers;
    scale_and_cap(scores, work);
    if (!modifiers.alibi_slopes.present()) return;
    expose_overflow(scores, modifiers);
    const Task& task = work.segment.task;
    float slopes[kThreadRows];
    float distances[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const Task::Place place = task.place(call_, thread_row(r));
      slopes[r] = alibi_slope(modifiers, task.item, place.head);
      distances[r] = static_cast<float>(task.sequence.query_offset +
                                        (place.query - first_key - thread_first_column()));
    }
    scores.for_each([&](float& score, int r, int column) {
      score = Alibi{slopes[r]}.apply(score, distances[r] - static_cast<float>(column));
    });
  }

  ATTENTILE_DEVICE void hide(Scores& scores, const Work& work, int first_key) const {
    const int origin = first_key + thread_first_column();
    Range<int> seen[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const Range<int> keys =
          work.segment.task.keys_of(call_, thread_row(r)).intersect(work.segment.keys);
      seen[r] = {keys.begin - origin, keys.end - origin};
    }
    scores.for_each([&](float& score, int r, int column) {
      score = seen[r].covers(column, 1) ? score : -kInfinity;
    });
  }

  ATTENTILE_DEVICE void send_weights(Softmax& softmax, Scores& scores, float scale, int tile,
                                     bool first) {
    Fragments<Element, kKeys> weights;
    const auto store = [&] { weights.store(block_.tails[tile], 0); };
    const auto correct = [&](const float(&factors)[kThreadRows]) {
      write_row_pair(block_.corrections[tile], factors);
    };
    correct({1, 1});
    if (first || !softmax.attempt(scores, Scaled{scale * kLog2E}, weights, store)) [[unlikely]] {
      first ? softmax.begin(scores, scale, weights)
            : softmax.update(scores, scale, weights, correct);
      store();
    }
    arrive_as_warp(block_.weighed[tile]);
  }

  ATTENTILE_DEVICE void finish_rows(Work& work, const Softmax& softmax, bool saw_listed_key) {
    const Segment& segment = work.segment;
    const Task& task = segment.task;
    float factors[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = thread_row(r);
      const bool writes = row < task.rows && thread_first_column() == 0;
      float sum = softmax.sum(r) + (work.spoiled ? NAN : 0);
      if (saw_listed_key) sum = checked_sum(sum, segment.keys);
      if (segment.whole()) {
        const Task::Place place = task.place(call_, row);
        const RowResult result =
            finish_row(call_.modifiers, task.item, place.head, softmax.reference(r),
                       checked_sum(sum, task.keys_of(call_, row)));
        factors[r] = result.factor * work.value_scale;
        if (writes) {
          call_.statistics.write(task.item, place.head, place.token, result.reference,
                                 result.log_sum());
        }
      } else {
        factors[r] = sum == 0 ? 0 : work.value_scale;
        float* const partial = segment.parts.at(segment.parts.own, row);
        if (writes)
          *reinterpret_cast<float2*>(partial + LatentPlan::kValueFeatures) = {softmax.reference(r),
                                                                              sum};
      }
    }
    write_row_pair(work.factors, factors);
    arrive_as_warp(work.finished);
  }

  static ATTENTILE_DEVICE void write_row_pair(float* rows, const float (&own)[kThreadRows]) {
    if (thread_first_column() == 0) row_pair(rows) = {own[0], own[1]};
  }

  const Call& call_;
  Block& block_;
  Block::HalfCursor halves_;
  Block::TileCursor tiles_;
};

}  // namespace attentile::cuda::hopper::latent
