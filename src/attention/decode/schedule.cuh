// Shares the work out among blocks, from lengths that only the device knows.
//
// A task costs one unit for each tile of keys that its sequence sees, and one for starting and
// ending. All tasks are laid end to end, and each block takes an equal run of units. So a block
// shares at most its first and its last task with other blocks.
//
// If tasks have clusters of their own, each has as many units as those have blocks.
#pragma once

#include "attention/decode/task.cuh"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda::decode {

// A tile's keys are a power of two.
ATTENTILE_DEVICE int tiles_in(Range<int> keys, const DecodeTiles& tiles) {
  return (keys.size() + tiles.keys - 1) >> (__ffs(tiles.keys) - 1);
}

// A block's part of one task.
struct Segment {
  Sequence sequence;
  Task task;
  int task_units;
  Range<int> units;

  ATTENTILE_DEVICE bool whole() const { return units.size() == task_units; }

  // Its share of the keys that the task sees, which may be fewer than the units allow for. The
  // rounding does no harm, as neighbours agree on their boundary.
  ATTENTILE_DEVICE Range<int> keys_among(Range<int> seen, const DecodeTiles& tiles) const {
    const float unit_tiles = __fdividef(tiles_in(seen, tiles), task_units);
    const auto boundary = [&](int unit) {
      return seen.begin + static_cast<int>(__fmul_rn(unit_tiles, unit)) * tiles.keys;
    };
    return seen.intersect(
        {boundary(units.begin), units.end == task_units ? seen.end : boundary(units.end)});
  }
};

// Every warp works the block's run out for itself, so that it needs no barrier and no kernel
// before.
class Schedule {
 public:
  ATTENTILE_DEVICE Schedule(const Parameters& call, const DecodeTiles& tiles)
      : call_(call), tiles_(tiles) {
    if (call.cluster == 0) {
      find_run();
      return;
    }
    const auto [item, unit] = call.item_blocks.divide(blockIdx.x);
    item_ = item;
    unit_ = unit;
    left_ = 1;
  }

  ATTENTILE_DEVICE bool done() const { return left_ <= 0; }

  ATTENTILE_DEVICE Segment next() {
    const Sequence sequence(call_, item_);
    int units = call_.cluster;
    int task = unit_ >> (__ffs(units) - 1 & 31);
    if (call_.cluster == 0) {
      units = task_units(sequence);
      task = static_cast<unsigned>(unit_) / units;
    }
    const int first = unit_ - task * units;
    const int taken = smaller(units - first, left_);
    const Segment segment{
        sequence, Task(call_, tiles_, item_, task), units, {first, first + taken}};
    left_ -= taken;
    unit_ += taken;
    if (task + 1 == tiles_.tasks_per_sequence()) {
      unit_ = 0;
      ++item_;
    }
    return segment;
  }

  // The blocks that work on the task of this block's first segment.
  ATTENTILE_DEVICE Range<int> blocks_of(const Segment& first) const {
    const auto owner = [&](int unit) {
      return static_cast<int>((int64_t{unit + 1} * smaller<int>(gridDim.x, total_) - 1) / total_);
    };
    const int begin = start_of(blockIdx.x) - first.units.begin;
    return {owner(begin), owner(begin + first.task_units - 1) + 1};
  }

 private:
  // Each lane counts the units of `span` sequences. Then the lanes share out the sequences of the
  // one in which the run starts, until that is a single sequence.
  ATTENTILE_DEVICE void find_run() {
    item_ = 0;
    total_ = 0;
#pragma unroll 1
    for (unsigned span = call_.items; span > 1 || total_ == 0;) {
      span = ceil_div<unsigned>(span, kWarpThreads);
      const int first = item_ + lane_index() * span;
      int own = 0;
#pragma unroll 1
      for (int item = first; item < smaller<int>(first + span, call_.items); ++item) {
        own += task_units(Sequence(call_, item)) * tiles_.tasks_per_sequence();
      }
      const auto [before, total] = warp_prefix(own);
      if (total_ == 0) {
        total_ = total;
        unit_ = start_of(blockIdx.x);
        left_ = start_of(blockIdx.x + 1) - unit_;
        if (done()) return;
      }
      const int lane = __popc(__ballot_sync(kWholeWarp, before + own <= unit_));
      unit_ -= __shfl_sync(kWholeWarp, before, lane);
      item_ += lane * span;
    }
  }

  // With fewer units than blocks, the last blocks get none.
  ATTENTILE_DEVICE int start_of(int block) const {
    const auto [each, rest] = call_.blocks.divide(total_);
    return each == 0 ? smaller(block, rest)
                     : block * each + call_.blocks.divide(block * rest).quotient;
  }

  ATTENTILE_DEVICE int task_units(const Sequence& sequence) const {
    return tiles_in(sequence.band_of(0, call_.queries - 1), tiles_) + 1;
  }

  const Parameters& call_;
  const DecodeTiles& tiles_;
  int total_;
  int left_;
  int item_;
  int unit_;  // among all the item's
};

}  // namespace attentile::cuda::decode
