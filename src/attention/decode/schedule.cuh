// Shares the work out among blocks, from lengths that only the device knows.
//
// A task costs one unit for each tile of keys that it sees, and one for starting and ending. All
// tasks are laid end to end, and each block takes an equal run of units. So a block shares at most
// its first and its last task with other blocks. If tasks are cut into chunks, a block takes those
// that start in its run, one at a time.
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

// What each of a sequence's tasks costs.
struct TaskCost {
  int tasks;
  int levels = 0;  // of its chunks; without any, the whole task counts as one
  int chunk_units;

  // The queries in the middle stand for all of a long sequence's.
  ATTENTILE_DEVICE TaskCost(const Parameters& call, const DecodeTiles& tiles,
                            const Sequence& sequence)
      : tasks(tiles.tasks(sequence.queries())) {
    const int margin = larger(sequence.queries() - DecodeTiles::kMaxRows, 0) / 2;
    const Range<int> tokens = sequence.tokens();
    int key_tiles =
        tiles_in(sequence.band_of(tokens.begin + margin, tokens.end - margin - 1), tiles);
    if (call.chunks.present()) levels = call.chunks.levels(tasks, key_tiles);
    // Arithmetic binds the tasks that have the most rows.
    const int rows = sequence.queries() * tiles.group_heads;
    if (call.cache.packed() && rows > DecodeTiles::kMaxRows / 2) key_tiles *= 2;
    chunk_units = (key_tiles >> levels >> call.unit_shift) + 1;
  }

  ATTENTILE_DEVICE int units() const { return chunk_units << levels; }
};

// A block's part of one task: some of its units, or one of its chunks.
struct Segment {
  Sequence sequence;
  Task task;
  int task_parts;
  Range<int> parts;
  int first_held;  // the first of the task's parts that this block takes

  // Whether the block has then been through the whole task.
  ATTENTILE_DEVICE bool completes_task() const {
    return first_held == 0 && parts.end == task_parts;
  }

  // Its share of the keys that the task sees, which may be fewer than the parts allow for. The
  // rounding does no harm, as neighbours agree on their boundary.
  ATTENTILE_DEVICE Range<int> keys_among(Range<int> seen, const DecodeTiles& tiles) const {
    const float part_tiles = __fdividef(tiles_in(seen, tiles), task_parts);
    const auto boundary = [&](int part) {
      return part >= task_parts
                 ? seen.end
                 : seen.begin + static_cast<int>(__fmul_rn(part_tiles, part)) * tiles.keys;
    };
    return seen.intersect({boundary(parts.begin), boundary(parts.end)});
  }
};

// Equal runs of all the units, one for each block that has a multiprocessor.
class Runs {
 public:
  Runs() = default;

  // The spare blocks come first, so that they have left by the time that the last ones start.
  ATTENTILE_DEVICE Runs(const Parameters& call, int total) : total_(total) {
    unsigned blocks = gridDim.x;
    if (call.busy_multiprocessors != nullptr) {
      const unsigned idle = call.multiprocessors - *call.busy_multiprocessors;
      blocks = larger(blocks * idle / call.multiprocessors, 1U);
    }
    first_block_ = gridDim.x - blocks;
    blocks_ = smaller<int>(blocks, total);  // with fewer units than blocks, the last ones get none
  }

  ATTENTILE_DEVICE Range<int> of(int block) const {
    const int run = block - first_block_;
    return run < 0 || run >= blocks_ ? Range<int>{} : Range<int>{start_of(run), start_of(run + 1)};
  }

  ATTENTILE_DEVICE int owner_of(int unit) const {
    return first_block_ + static_cast<int>((int64_t{unit + 1} * blocks_ - 1) / total_);
  }

 private:
  ATTENTILE_DEVICE int start_of(unsigned run) const {
    const unsigned blocks = blocks_;
    return run * (total_ / blocks) + run * (total_ % blocks) / blocks;
  }

  int total_ = 0;
  int first_block_ = 0;
  int blocks_ = 0;
};

// The task in which a block's run starts.
struct FirstTask {
  Task task;
  TaskCost cost;
  int first_unit;  // of the task, among all
  bool began_earlier;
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
    const bool spare =
        call.cache.packed() && unit >= tiles.tasks(Sequence(call, item).queries()) * call.cluster;
    left_ = spare ? 0 : 1;
  }

  ATTENTILE_DEVICE bool done() const { return left_ <= 0; }
  ATTENTILE_DEVICE const Runs& runs() const { return runs_; }

  // For equal shares, before anything else changes the schedule.
  ATTENTILE_DEVICE FirstTask first_task() const {
    const Sequence sequence(call_, item_);
    const TaskCost cost(call_, tiles_, sequence);
    const int task = static_cast<unsigned>(unit_) / cost.units();
    const int first = unit_ - task * cost.units();
    return {Task(call_, tiles_, item_, sequence, task), cost, runs_.of(blockIdx.x).begin - first,
            first > 0};
  }

  // Leaves a chunk that started before the run to its own block. It must come before next().
  ATTENTILE_DEVICE void start_at_whole_chunk() {
    if (!call_.chunks.present() || call_.cluster > 0 || done()) return;
    const TaskCost cost(call_, tiles_, Sequence(call_, item_));
    const int chunk = ceil_div<unsigned>(unit_, cost.chunk_units);
    first_chunk_ = chunk & ((1 << cost.levels) - 1);
    advance(chunk * cost.chunk_units - unit_, cost);
  }

  ATTENTILE_DEVICE Segment next() {
    if (call_.cluster > 0) return next_in_cluster();
    if (call_.cache.packed() && unit_ == 0) skip_sequences_without_tasks();
    const Sequence sequence(call_, item_);
    const TaskCost cost(call_, tiles_, sequence);
    const int chunk = static_cast<unsigned>(unit_) / cost.chunk_units;
    const int first = unit_ - chunk * cost.chunk_units;
    Segment segment{sequence,
                    Task(call_, tiles_, item_, sequence, chunk >> cost.levels),
                    cost.chunk_units,
                    {first, smaller(cost.chunk_units, first + left_)},
                    first};
    if (call_.chunks.present()) {
      segment.task_parts = 1 << cost.levels;
      const int own = chunk & (segment.task_parts - 1);
      if (own == 0) first_chunk_ = 0;
      segment.parts = {own, own + 1};
      segment.first_held = first_chunk_;
    }
    advance(cost.chunk_units - first, cost);
    return segment;
  }

 private:
  // A task may have fewer chunks than its cluster has blocks.
  ATTENTILE_DEVICE Segment next_in_cluster() {
    left_ = 0;
    const Sequence sequence(call_, item_);
    const int rank = unit_ & (call_.cluster - 1);
    return {sequence,
            Task(call_, tiles_, item_, sequence, unit_ >> (__ffs(call_.cluster) - 1 & 31)),
            call_.chunks.present() ? 1 << TaskCost(call_, tiles_, sequence).levels : call_.cluster,
            {rank, rank + 1},
            rank};
  }

  ATTENTILE_DEVICE void advance(int units, const TaskCost& cost) {
    left_ -= units;
    unit_ += units;
    if (unit_ == cost.tasks * cost.units()) {
      unit_ = 0;
      ++item_;
    }
  }

  // As the run has units left, a later sequence has tasks.
  ATTENTILE_DEVICE void skip_sequences_without_tasks() {
#pragma unroll 1
    for (unsigned lanes = 0; lanes == 0;) {
      const int item = smaller(item_ + lane_index(), call_.items - 1);
      lanes = __ballot_sync(kWholeWarp, !Sequence::tokens_of(call_, item).empty());
      item_ += lanes == 0 ? kWarpThreads : __ffs(lanes) - 1;
    }
  }

  // Each lane counts the units of `span` sequences. Then the lanes share out the sequences of the
  // one in which the run starts, until that is a single sequence.
  ATTENTILE_DEVICE void find_run() {
    item_ = 0;
    left_ = 0;
#pragma unroll 1
    for (unsigned span = call_.items; span > 1 || left_ == 0;) {
      span = ceil_div<unsigned>(span, kWarpThreads);
      const int first = item_ + lane_index() * span;
      int own = 0;
#pragma unroll 1
      for (int item = first; item < smaller<int>(first + span, call_.items); ++item) {
        const TaskCost cost(call_, tiles_, Sequence(call_, item));
        own += cost.tasks * cost.units();
      }
      const auto [before, total] = warp_prefix(own);
      if (left_ == 0) {
        runs_ = Runs(call_, total);
        const Range<int> run = runs_.of(blockIdx.x);
        unit_ = run.begin;
        left_ = run.size();
        if (done()) return;
      }
      const int lane = __popc(__ballot_sync(kWholeWarp, before + own <= unit_));
      unit_ -= __shfl_sync(kWholeWarp, before, lane);
      item_ += lane * span;
    }
  }

  const Parameters& call_;
  const DecodeTiles& tiles_;
  Runs runs_;
  int left_;
  int item_;
  int unit_;  // among all the item's
  int first_chunk_ = 0;
};

}  // namespace attentile::cuda::decode
