// The work of a block that keeps some rows of one list while the list's keys pass by.
#pragma once

#include "attention/sparse/portable/inputs.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::listed::portable {

struct ListInputs : Inputs {
  GatherBlock block;
  Divisor row_tiles;
  Divisor splits;
  int split_positions;
  bool masks_lists;  // all the rows of a list share their row of the mask
  bool masks_rows;

  ListInputs(const Arguments& args, const ListLaunch& launch)
      : Inputs(args),
        block(launch.block),
        row_tiles(launch.row_tiles),
        splits(launch.splits),
        split_positions(launch.split_positions),
        masks_lists(mask.present() && (group_heads.value() == 1 || mask.strides.head == 0) &&
                    (lists.block_queries.value() == 1 || mask.strides.row == 0)),
        masks_rows(mask.present() && !masks_lists) {}
};

inline int64_t count_blocks(const Arguments& args, const ListLaunch& launch) {
  return count_lists(args.problem, args.plan) * launch.splits * launch.row_tiles;
}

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
class ListPass {
 public:
  // Neighbouring blocks share their keys, and the longest lists of a causal call go first.
  ATTENTILE_DEVICE explicit ListPass(const ListInputs& inputs)
      : inputs_(inputs), warp_(inputs.block) {
    const auto [part, row_tile] = inputs.row_tiles.divide(blockIdx.x);
    const auto [list, split] = inputs.splits.divide(part);
    const auto [matrix, rank] = inputs.query_blocks.divide(list);
    matrix_ = inputs.matrix_at(matrix);
    query_block_ = inputs.lists.query_blocks - 1 - rank;
    first_row_ = row_tile * inputs.block.kept_rows();
    split_ = split;
  }

  ATTENTILE_DEVICE const Warp<Element>& warp() const { return warp_; }
  ATTENTILE_DEVICE int item() const { return matrix_.item; }
  ATTENTILE_DEVICE int split() const { return split_; }
  ATTENTILE_DEVICE Row row_at(int row) const {
    return inputs_.row_at(matrix_, query_block_, first_row_ + row);
  }
  ATTENTILE_DEVICE Row own_row(int r) const { return row_at(warp_.row(r)); }

  // From the block's first on. It may be more than the block keeps, or negative.
  ATTENTILE_DEVICE int rows() const {
    const int queries = inputs_.lists.block_queries.value();
    return smaller(queries, inputs_.geometry.queries - query_block_ * queries) *
               inputs_.group_heads.value() -
           first_row_;
  }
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
    const Element* const keys = inputs_.k.row<Element>(item(), inputs_.key_head(matrix_), 0);
    const Element* const values = inputs_.v.row<Element>(item(), inputs_.value_head(matrix_), 0);
    int position = split_ * inputs_.split_positions;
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
  ATTENTILE_DEVICE KeyQueue& queue() const {
    return *in_shared<KeyQueue>(inputs_.block.own_offset);
  }

  // For the first warp.
  ATTENTILE_DEVICE void queue_more(int& position, int& queued) const {
    const Lists& lists = inputs_.lists;
    int* const ring = queue().keys;
    const int end = smaller((split_ + 1) * inputs_.split_positions, lists.positions());
    if (position >= end) {
      ring[(queued + lane_index()) & KeyQueue::kSize - 1] = Lists::kVoid;
      queued += kWarpThreads;
      return;
    }
    const Row first = row_at(0);
    const int64_t list = lists.list_of(item(), first.head, query_block_);
    int keys[KeyQueue::kBatch];
#pragma unroll
    for (int i = 0; i < KeyQueue::kBatch; ++i)
      keys[i] = lists.key_at(list, smaller(position + i * kWarpThreads + lane_index(), end - 1));
    Range<int> seen;
#pragma unroll 1
    for (int slab = 0; slab < inputs_.block.slabs; ++slab)
      seen = seen.bounding_range(queue().seen[slab]);
    bool wanted[KeyQueue::kBatch];
#pragma unroll
    for (int i = 0; i < KeyQueue::kBatch; ++i) {
      wanted[i] = position + i * kWarpThreads + lane_index() < end && holds(seen, keys[i]);
      if (wanted[i] && inputs_.masks_lists)
        wanted[i] = inputs_.mask.at(item(), first.head, first.query, keys[i]) != 0;
    }
#pragma unroll
    for (int i = 0; i < KeyQueue::kBatch; ++i) {
      if (keys[i] == Lists::kPastTheEnd) raise_alarm(inputs_.alarm);
      const unsigned lanes = __ballot_sync(kWholeWarp, wanted[i]);
      const int place = queued + __popc(lanes & (1U << lane_index()) - 1);
      if (wanted[i]) ring[place & KeyQueue::kSize - 1] = keys[i];
      queued += __popc(lanes);
    }
    position += KeyQueue::kBatch * kWarpThreads;
  }

  const ListInputs& inputs_;
  Warp<Element> warp_;
  Matrix matrix_;
  int query_block_;
  int first_row_;
  int split_;
  Range<int> ranges_[kThreadRows];
};

}  // namespace attentile::cuda::listed::portable
