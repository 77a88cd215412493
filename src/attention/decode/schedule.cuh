// Shares the work out among blocks, from lengths that only the device knows.
//
// A task costs one unit for each tile of keys that it sees, and a few for starting and ending. All
// tasks are laid end to end, and each block takes an equal run of units. So a block shares at most
// its first and its last task with other blocks. If tasks are cut into chunks, a block takes those
// that start in its run.
//
// If tasks have clusters of their own, each has as many units as those have blocks.
#pragma once

#include "attention/decode/units.cuh"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda::decode {

// A block's part of one task: some of its units, or of its chunks.
struct Segment {
  Sequence sequence;
  Task task;
  int task_parts;
  Range<int> parts;
  int first_held;  // the first of the task's parts that this block takes
  // At the end of this part the block has the task's results, or its share of a cluster's.
  int completing_end;
  int keyless_parts = 0;  // the first ones, which pay for the start

  ATTENTILE_DEVICE bool completes() const { return parts.end == completing_end; }

  // Where a part starts among the keys that the task sees, which may be fewer than the parts allow
  // for. The rounding does no harm, as neighbours agree on their boundary.
  ATTENTILE_DEVICE int first_key(int part, Range<int> seen, const DecodeTiles& tiles) const {
    const float part_tiles =
        __fdividef(tiles_in(seen, tiles), larger(task_parts - keyless_parts, 1));
    const auto tile = static_cast<int>(__fmul_rn(part_tiles, larger(part - keyless_parts, 0)));
    return part >= task_parts ? seen.end : smaller(seen.begin + tile * tiles.keys, seen.end);
  }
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

  // For the whole warp.
  ATTENTILE_DEVICE bool done() const { return warp_uniform(left_) <= 0; }
  ATTENTILE_DEVICE Runs runs() const { return {call_, total_}; }

  // For equal shares, before anything else changes the schedule.
  ATTENTILE_DEVICE FirstTask first_task() const {
    const Sequence sequence(call_, item_);
    const TaskCost cost(call_, tiles_, sequence);
    const int task = static_cast<unsigned>(unit_) / cost.units();
    const int first = unit_ - task * cost.units();
    return {Task(call_, tiles_, item_, sequence, task), cost, runs().of(blockIdx.x).begin - first,
            first > 0};
  }

  ATTENTILE_DEVICE Segment next() {
    if (call_.cluster == 0 && call_.cache.packed() && unit_ == 0) skip_sequences_without_tasks();
    const Sequence sequence(call_, item_);
    if (call_.cluster > 0) {
      const int rank = unit_ & (call_.cluster - 1);
      const Task task(call_, tiles_, item_, sequence, unit_ >> (__ffs(call_.cluster) - 1 & 31));
      left_ = 0;
      Segment segment{sequence, task, call_.cluster, {rank, rank + 1}, rank, rank + 1};
      if (call_.chunks.present()) [[unlikely]]
        take_chunks_in_cluster(segment, rank);
      return segment;
    }
    const TaskCost cost(call_, tiles_, sequence);
    const int task = static_cast<unsigned>(unit_) / cost.units();
    const int first = unit_ - task * cost.units();
    Segment segment{sequence,        Task(call_, tiles_, item_, sequence, task),
                    cost.units(),    {first, smaller(cost.units(), first + left_)},
                    first,           first == 0 ? cost.units() : -1,
                    cost.start_units};
    int units = segment.parts.size();
    if (call_.chunks.present()) [[unlikely]]
      units = take_chunks(segment, cost) - first;
    advance(units, cost);
    return segment;
  }

 private:
  // Sets a segment to the chunks from `held` that the block has not yet taken. If the copies
  // cannot go on from one to the next, it gets only the first. Returns whether any remain.
  ATTENTILE_DEVICE bool take_of(Range<int> held, Segment& segment) {
    segment.first_held = held.begin - (call_.cluster > 0 ? 0 : chunks_taken_);
    segment.parts = {segment.first_held + chunks_taken_, held.end};
    segment.keyless_parts = 0;
    if (tiles_.stages_beside_partials(segment.task.rows) < 2)
      segment.parts.end = smaller(held.end, segment.parts.begin + 1);
    const bool remain = segment.parts.end < held.end;
    chunks_taken_ = remain ? chunks_taken_ + 1 : 0;
    return remain;
  }

  // Turns a segment's units into the chunks that start in them, of which there may be none.
  // Returns the unit at which the run goes on.
  ATTENTILE_DEVICE int take_chunks(Segment& segment, const TaskCost& cost) {
    const Range<int> units = segment.parts;
    const bool remain =
        take_of({cost.first_chunk_from(units.begin), cost.first_chunk_from(units.end)}, segment);
    segment.task_parts = 1 << cost.levels;
    segment.completing_end = segment.first_held == 0 ? segment.task_parts : -1;
    return remain ? segment.parts.end * cost.chunk_units : units.end;
  }

  // A task may have fewer chunks than its cluster has blocks. The rest get one without keys.
  ATTENTILE_DEVICE void take_chunks_in_cluster(Segment& segment, int rank) {
    segment.task_parts = 1 << TaskCost(call_, tiles_, segment.sequence).levels;
    const int each = larger(segment.task_parts >> (__ffs(call_.cluster) - 1 & 31), 1);
    segment.completing_end = (rank + 1) * each;
    left_ = take_of({rank * each, (rank + 1) * each}, segment) ? 1 : 0;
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
        total_ = total;
        const Range<int> run = runs().of(blockIdx.x);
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
  int total_ = 0;
  int left_;
  int item_;
  int unit_;              // among all the item's
  int chunks_taken_ = 0;  // of the task, in earlier segments
};

}  // namespace attentile::cuda::decode
