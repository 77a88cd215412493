// How a block keeps some rows of one list while the list's keys pass by.
#pragma once

#include "attention/sparse/gpu/list_work.cuh"
#include "attention/sparse/portable/kernel.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::listed::portable {

// The keys that pass by, in the order of the list, but without those that no kept row sees. The
// first warp finds them, some steps ahead of the copies. After the last come void ones.
struct KeyQueue {
  static constexpr int kBatch = 4;  // positions that a lane looks up at once
  static constexpr int kSize = 256;
  // Slower warps may still be reading the step before the oldest stage's.
  static_assert((GatherBlock::kMostStages + 1) * kRows + kBatch * kWarpThreads <= kSize);

  alignas(8) int keys[kSize];
  Range<int> seen[GatherBlock::kMostSlabs];  // the bounding range of each slab's keys

  ATTENTILE_DEVICE const int* of_step(int step) const { return keys + (step * kRows & kSize - 1); }
};
static_assert(sizeof(KeyQueue) <= GatherBlock::kOwnBytes);

template <typename Element>
class ListPass : public ListWork {
 public:
  ATTENTILE_DEVICE ListPass(const ListInputs& inputs, const GatherBlock& block)
      : ListWork(inputs), block_(block), warp_(block) {}

  ATTENTILE_DEVICE const Warp<Element>& warp() const { return warp_; }
  ATTENTILE_DEVICE Row own_row(int r) const { return row_at(warp_.row(r)); }
  ATTENTILE_DEVICE bool has_row(int r) const { return warp_.row(r) < rows(); }

  ATTENTILE_DEVICE void keep(KeptSlice<Element>& kept, const GlobalRows& tensor) const {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const Row row = own_row(r);
      warp_.keep(kept, r, tensor, item(), row.head, row.query, has_row(r));
    }
  }

  // keys_of(r) gives the range of a row that exists, which is {0, 0} if it is empty.
  template <typename KeysOf>
  ATTENTILE_DEVICE void set_ranges(KeysOf keys_of) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) ranges_[r] = has_row(r) ? keys_of(r) : Range<int>{};
    const Range<int> seen = warp_bounding_range(ranges_[0].bounding_range(ranges_[1]));
    if (lane_index() == 0 && warp_.has_first_slice()) queue().seen[warp_.slab()] = seen;
  }
  ATTENTILE_DEVICE bool sees_keys(int r) const { return !ranges_[r].empty(); }

  // For the whole block. Calls use(step, stage) for each step of keys.
  template <typename Use>
  ATTENTILE_DEVICE void sweep(Use use) const {
    const Element* const keys = inputs_.k.row<Element>(item(), inputs_.key_head(matrix()), 0);
    const Element* const values = inputs_.v.row<Element>(item(), inputs_.value_head(matrix()), 0);
    int position = positions().begin;
    int queued = 0;
    __syncthreads();
    warp_.run_steps(
        [&](int step) {
          if (threadIdx.x >= kWarpThreads) return;
#pragma unroll 1
          while (queued < (step + 1) * kRows) queue_more(position, queued);
        },
        [&](int step, int stage) {
          const int* const listed = queue().of_step(step);
          if (listed[0] < 0) return;
          warp_.gather(stage, inputs_.k.columns, inputs_.v.columns, [&](int row) {
            const int key = listed[row];
            return RowPair<Element>{keys + key * inputs_.k.strides.row,
                                    values + key * inputs_.v.strides.row, key >= 0};
          });
        },
        [&](int step, int stage) {
          if (queue().of_step(step)[0] < 0) return false;
          use(step, stage);
          return true;
        });
  }

  // Sets the logits of hidden keys to -inf, whatever they were.
  ATTENTILE_DEVICE void hide(Scores& logits, int step) const {
    const int* const listed = queue().of_step(step);
    logits.for_each([&](float& logit, int r, int column) {
      logit = holds(ranges_[r], column_entry(listed, column)) ? logit : -kInfinity;
    });
    if (!inputs_.masks_rows) [[likely]]
      return;
    logits.for_each([&](float& logit, int r, int column) {
      const Row row = own_row(r);
      const int key = column_entry(listed, column);
      const bool shown =
          logit != -kInfinity && inputs_.mask.at(item(), row.head, row.query, key) != 0;
      logit = shown ? logit : -kInfinity;
    });
  }

  ATTENTILE_DEVICE void store(const ResultRows& target, const SliceSums<Element>& sums,
                              const float (&factors)[kThreadRows]) const {
    const auto place_of = [&](int number) {
      const Row row = row_at(number);
      return target.row<Element>(item(), row.head, row.query);
    };
    warp_.store(target, rows(), place_of, sums, factors);
  }

 private:
  ATTENTILE_DEVICE KeyQueue& queue() const { return *in_shared<KeyQueue>(block_.own_offset); }

  // For the first warp.
  ATTENTILE_DEVICE void queue_more(int& position, int& queued) const {
    int* const ring = queue().keys;
    if (position >= positions().end) {
      ring[(queued + lane_index()) & KeyQueue::kSize - 1] = Lists::kVoid;
      queued += kWarpThreads;
      return;
    }
    Range<int> seen;
#pragma unroll 1
    for (int slab = 0; slab < block_.slabs; ++slab) seen = seen.bounding_range(queue().seen[slab]);
    int keys[KeyQueue::kBatch];
    look_up(keys, position, seen);
#pragma unroll
    for (const int key : keys) {
      const unsigned lanes = __ballot_sync(kWholeWarp, key >= 0);
      const int place = queued + __popc(lanes & (1U << lane_index()) - 1);
      if (key >= 0) ring[place & KeyQueue::kSize - 1] = key;
      queued += __popc(lanes);
    }
    position += KeyQueue::kBatch * kWarpThreads;
  }

  const GatherBlock& block_;
  Warp<Element> warp_;
  Range<int> ranges_[kThreadRows];
};

}  // namespace attentile::cuda::listed::portable
