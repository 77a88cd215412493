// Zeroing and rounding the sums of dQ inside the kernel that adds to them; see SumUpkeepPlan.
#pragma once

#include <cstdint>

#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/query_sums.cuh"
#include "attention/plans/hopper_plan.hpp"
#include "base/cuda/ptx/bulk_order.cuh"

namespace attentile::cuda::hopper {

// A whole warp calls each method, and stops when `busy()` says that its own job needs it. No warp
// ever waits for anything that a running warp has not claimed, so blocks need not be resident
// together. Without a plan, nothing happens.
class SumUpkeep {
 public:
  SumUpkeep(const LaunchArguments& args, const HopperLaunch& launch)
      : sums_(args),
        blocks_(args.query_blocks()),
        numbering_(args.block_numbering()),
        grad_q_(args.grad_q()),
        scale_(static_cast<float>(args.problem.scale)),
        block_count_(args.query_block_count()),
        streams_per_item_(launch.schedule.heads_per_item),
        stream_works_(launch.schedule.tiles_per_head) {
    if (!launch.upkeep) return;
    tallies_ = args.scratch<SumTally>(launch.upkeep->tallies_offset);
    counter_ = args.scratch<int>(launch.upkeep->counter_offset);
    stream_blocks_ = launch.upkeep->stream_blocks;
    blocks_ahead_ = launch.upkeep->blocks_ahead;
  }

  // The first block of the work's stream.
  template <typename Work>
  ATTENTILE_DEVICE int stream_of(const Work& work) const {
    return (work.item * streams_per_item_ + work.head_group) * stream_blocks_;
  }

  // Returns once the stream may be added to.
  ATTENTILE_DEVICE void ensure_zeroed(int stream) const {
    if (tallies_ == nullptr || stream < blocks_ahead_) return;
    while (observe(tallies_[stream].zeroed_blocks) != stream_blocks_)
      zero_one_before(stream + stream_blocks_);
    __threadfence();
  }

  template <typename Busy>
  ATTENTILE_DEVICE void zero_ahead(int stream, Busy busy) const {
    if (tallies_ == nullptr) return;
    while (!busy() && zero_one_before(stream + blocks_ahead_)) {
    }
  }

  // For the thread that started a work's adds, after the last.
  ATTENTILE_DEVICE void finish_work(int stream) const {
    if (tallies_ == nullptr) return;
    wait_for_bulk_writes();
    fence_global_writes();
    __threadfence();
    atomicAdd(&tallies_[stream].finished_works, 1);
  }

  // How far a warp has come with its share of the blocks.
  struct Progress {
    int block;
    int piece = 0;
  };

  // Goes as far as the streams are finished. A work that has no steps is not counted, so its stream
  // and those after it are left to the pass that follows.
  template <typename Element, typename Busy>
  ATTENTILE_DEVICE void round_behind(Progress& at, Busy busy) const {
    if (tallies_ == nullptr) return;
    for (; at.block < block_count_; at = {at.block + static_cast<int>(gridDim.x)}) {
      const int stream = at.block - at.block % stream_blocks_;
      if (busy() || observe(tallies_[stream].finished_works) != stream_works_) return;
      __threadfence();
      const RowSpan rows = numbering_.rows_of(at.block);
      for (; at.piece / kGroupWarps * kPieceColumns < grad_q_.columns; ++at.piece) {
        if (busy()) return;
        round_piece<Element>(at.block, rows, at.piece % kGroupWarps, at.piece / kGroupWarps);
      }
      if (lane_index() == 0) tallies_[at.block].rounded = 1;
    }
  }

 private:
  static constexpr int kPieceColumns = 32;  // a loading warp has registers for no more
  static constexpr int kStripRows = QueryBlock::kQueries / kGroupWarps;

  static ATTENTILE_DEVICE int observe(const volatile int& count) { return warp_uniform(count); }

  // False if all the blocks before `end` have been claimed.
  ATTENTILE_DEVICE bool zero_one_before(int end) const {
    if (blocks_ahead_ + observe(*counter_) >= smaller(end, block_count_)) return false;
    const int block = blocks_ahead_ + warp_uniform(lane_index() == 0 ? atomicAdd(counter_, 1) : 0);
    if (block >= block_count_) return false;
    sums_.zero(block);
    fence_global_writes();
    __threadfence();
    __syncwarp();
    if (lane_index() == 0) atomicAdd(&tallies_[block - block % stream_blocks_].zeroed_blocks, 1);
    return true;
  }

  template <typename Element>
  ATTENTILE_DEVICE void round_piece(int block, RowSpan rows, int strip, int piece) const {
    const auto blind = reinterpret_cast<const uint16_t*>(&blocks_[block].blind)[strip];
    auto tile = sums_.read_strip<kPieceColumns>(block, strip, piece * kPieceColumns);
    const unsigned own_blind = blind >> lane_index() / 4;
    clear_rows(tile, (own_blind & 1) != 0, (own_blind >> 8 & 1) != 0);
    // store_rows gives each warp the rows that it has in a warpgroup's tile.
    const int shift =
        (strip - static_cast<int>(threadIdx.x / kWarpThreads % kGroupWarps)) * kStripRows;
    rows.first += shift;
    rows.count -= shift;
    store_rows<Element>(grad_q_, rows, tile, {scale_, scale_}, piece * kPieceColumns);
  }

  QuerySums sums_;
  const QueryBlock* blocks_;
  BlockNumbering numbering_;
  ResultRows grad_q_;
  float scale_;
  int block_count_;
  int streams_per_item_;
  int stream_works_;
  SumTally* tallies_ = nullptr;
  int* counter_ = nullptr;
  int stream_blocks_ = 0;
  int blocks_ahead_ = 0;
};

}  // namespace attentile::cuda::hopper
