// The ring sweep's warpgroup that moves chunks in and results out.
#pragma once

#include "linear/gpu/view_offsets.cuh"
#include "linear/hopper/ring_results.cuh"

namespace attentile::cuda::linear_kernels {

template <typename Block>
class TransferGroup {
  using Shared = RingShared<Block::kPanels>;

  static constexpr int kMostUnderWay = 3;

 public:
  ATTENTILE_DEVICE TransferGroup(const Block& block, Shared& shared)
      : TransferGroup(block, shared,
                      {block.head_id, block.sweep.x.view, block.sweep.y.view, block.sweep.u.view,
                       block.sweep.result, block.sweep.log_decay, block.sweep.factors,
                       block.sweep.denominators}) {}

  // A chunk's slot comes free just before its result is ready.
  ATTENTILE_DEVICE void run() {
    load_weights(warp_);
    for (int n = 0; n < block_.chunks + Shared::kStages; ++n) {
      const int done = n - Shared::kStages;
      const bool writes = !Block::kKeySized && done >= 0 && sweep_.emits;
      const int slot = shared_.chunks.acquire(n);
      if (writes && block_.normalizes()) save_denominators(done, shared_.denominators[slot]);
      if (n < block_.chunks) {
        start_copies(n, slot);
        if (Block::kGeneral && n % kGroupWarps == warp_) publish_weights(n, slot);
      }
      if (writes) writer_.write(shared_, done);
    }
    if (block_.decays() && sweep_.segment_decay.present()) write_segment_decay();
  }

 private:
  enum View { kX, kY, kU, kResult, kDecay, kFactors, kDenominators };

  ATTENTILE_DEVICE TransferGroup(const Block& block, Shared& shared, const ViewOffsets& offsets)
      : block_(block),
        sweep_(block.sweep),
        shared_(shared),
        x_(sweep_.x.view, offsets[kX], sizeof(BFloat16), block.begin,
           block.tokens_before(block.x_end), block.first_x, sweep_.x_columns),
        y_(sweep_.y.view, offsets[kY], sizeof(BFloat16), block.begin,
           block.tokens_before(block.y_end), block.first_x, sweep_.x_columns),
        u_(sweep_.u.view, offsets[kU], sizeof(BFloat16), block.begin,
           block.tokens_before(block.y_end), block.first_u, sweep_.u_columns),
        writer_(block, 0, offsets[kResult]),
        weight_maker_(sweep_, offsets[kDecay], offsets[kFactors], block.weights_end()),
        warp_(warp_index() % kGroupWarps) {
    if (!sweep_.reversed() && !block.decays() && !sweep_.factors.present()) {
      steady_chunks_ = block.tokens_before(block.visible.keys) / kSide;
    }
    const HeadView& saved = sweep_.denominators;
    if (block.normalizes() && saved.present() && block.u_slice == 0) {
      denominators_ = reinterpret_cast<float*>(saved.data) + offsets[kDenominators] +
                      block.x_slice * saved.part;
    }
  }

  ATTENTILE_DEVICE void start_copies(int n, int slot) {
    const int first = block_.first_row(n);
    SplitPanel<1>* const panels = shared_.tiles[slot].panels;
    // More chunks under way than this gain nothing.
    if (n >= kMostUnderWay) shared_.await_copies(n - kMostUnderWay);
    if (sweep_.emits) x_.start_copies(first, panels);
    if (sweep_.absorbs) {
      y_.start_copies(first, panels + Block::kPanels);
      u_.start_copies(first, panels + 2 * Block::kPanels);
    }
    arrive_after_copies(shared_.copied[slot]);
  }

  // Whether the chunk has the same weights as the one that was in its slot before.
  ATTENTILE_DEVICE bool keeps_weights(int n) const {
    return n >= Shared::kStages && n < steady_chunks_;
  }

  ATTENTILE_DEVICE void load_weights(int n) {
    if (Block::kGeneral && n < block_.chunks && !keeps_weights(n)) {
      weight_maker_.load(block_.begin + block_.first_row(n));
    }
  }

  // The warps take turns, which gives their loads four chunks of time.
  ATTENTILE_DEVICE void publish_weights(int n, int slot) {
    if (!keeps_weights(n)) make_weights(slot);
    __syncwarp();
    if (lane_index() == 0) shared_.copied[slot].arrive();
    load_weights(n + kGroupWarps);
  }

  ATTENTILE_DEVICE void make_weights(int slot) {
    ChunkWeights& weights = shared_.numbers[slot].weights;
    log2_decay_ += weight_maker_.make(weights);
    if (block_.holds_sum()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 2 * lane_index() + i / 2;
        shared_.vectors[slot].to_sum.set(token, i % 2, weights.to_sum[token]);
      }
    }
  }

  ATTENTILE_DEVICE void save_denominators(int n, const float* of_chunk) const {
    const int64_t token = block_.begin + block_.first_row(n) + group_thread();
    if (denominators_ != nullptr && group_thread() < kSide && token < block_.end) {
      denominators_[token * sweep_.denominators.layout.row] = of_chunk[group_thread()];
    }
  }

  ATTENTILE_DEVICE void write_segment_decay() const {
    const bool resets = __any_sync(kWholeWarp, weight_maker_.has_met_reset());
    if (lane_index() == 0) {
      shared_.log2_decays[warp_] = log2_decay_;
      shared_.resets[warp_] = resets;
    }
    named_barrier_sync(1, kGroupThreads);
    double total = 0;
    bool any_resets = false;
    for (const double part : shared_.log2_decays) total += part;
    for (const bool part : shared_.resets) any_resets |= part;
    block_.write_segment_decay(total, any_resets);
  }

  const Block& block_;
  const Sweep& sweep_;
  Shared& shared_;
  ThreadRows<Block::kPanels> x_;
  ThreadRows<Block::kPanels> y_;
  ThreadRows<1> u_;
  RingResultWriter<Block> writer_;
  WeightMaker<BFloat16> weight_maker_;
  int warp_;
  int steady_chunks_ = 0;  // so many of the first have equal weights
  double log2_decay_ = 0;
  float* denominators_ = nullptr;
};

}  // namespace attentile::cuda::linear_kernels
