// Shares the work out among teams of blocks, from lengths that only the device knows.
//
// A piece is a task or, under batch_invariant, one of its parts. It costs a unit for each tile of
// keys, and one for starting and ending. All pieces are laid end to end, and each team gets an
// equal run of units. It then either cuts the pieces at the ends of its run, or takes whole those
// that start within it.
#pragma once

#include <climits>
#include <cstring>

#include "attention/hopper/latent/task.cuh"
#include "base/cuda/tile/prefix_sum.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::hopper::latent {

// Tiles start at multiples of their size, whatever the band.
ATTENTILE_DEVICE Range<int> tiles_of(Range<int> keys) {
  if (keys.empty()) return {};
  return {static_cast<int>(static_cast<unsigned>(keys.begin) / kKeys),
          static_cast<int>(ceil_div<unsigned>(keys.end, kKeys))};
}

// The tiles that some of a piece's units stand for. The rounding does no harm, as neighbours agree
// on their boundary.
ATTENTILE_DEVICE Range<int> cut(Range<int> keys, Range<int> some, int all) {
  const Range<int> tiles = tiles_of(keys);
  const float each = __fdividef(tiles.size(), all);
  const auto boundary = [&](int unit) {
    return (tiles.begin + static_cast<int>(fmaf(each, unit, 0.5F))) * kKeys;
  };
  return keys.intersect({boundary(some.begin), some.end == all ? keys.end : boundary(some.end)});
}

// Each team has room for a task that it goes on with, and then for one that it begins.
ATTENTILE_DEVICE Parts parts_of_cut(const auto& call, int team, unsigned share, Range<int> units,
                                    int all) {
  const int before = ceil_div<unsigned>(units.begin, share);
  const int after = ceil_div<unsigned>(all - units.end, share);
  const int room = call.plan.partial_rows * LatentPlan::kPartialPitch;
  float* const first = call.partials + (2 * (team - before) + 1) * room;
  return {before + 1 + after, before, 2 * room, first, first + room};
}

// Under batch_invariant, all the rows of a group.
ATTENTILE_DEVICE Segment invariant_segment(const Parameters& call, const Sequence& sequence,
                                           int item, int group) {
  const int rows = sequence.queries * call.group_heads.value();
  const Range<int> keys = sequence.band_of(0, sequence.queries - 1);
  const int step = smaller(rows, LatentPlan::kMostPartRows) * LatentPlan::kPartialPitch;
  const int64_t room = call.plan.partials_by_token
                           ? int64_t{sequence.first_token} * call.groups + group * sequence.queries
                           : int64_t{item} * call.groups + group;
  float* const first = call.partials + room * call.plan.partial_rows * LatentPlan::kPartialPitch;
  return {{sequence, item, group, 0, rows},
          keys,
          {LatentPlan::invariant_parts(rows, tiles_of(keys).size()), 0, step, first, first + step}};
}

// For a whole warp.
class Schedule {
 public:
  ATTENTILE_DEVICE Schedule(const Parameters& call, int block) : call_(call), block_(block) {
    find_run();
  }

  ATTENTILE_DEVICE bool done() const { return left_ <= 0; }

  // Whether all that the call reads is within a few times the L2 cache's size.
  ATTENTILE_DEVICE bool is_brief() const { return share_ <= 40; }

  ATTENTILE_DEVICE Segment next() {
    const Pieces& pieces = pieces_;
#pragma unroll 1
    for (; piece_ >= pieces.count(call_); piece_ = 0) [[unlikely]] look_up(++item_);
    const int rest = pieces.units - unit_;
    const Range<int> units{unit_,
                           cuts_ && left_ < rest ? unit_ + static_cast<int>(left_) : pieces.units};
    const Segment segment = describe(sequence_, pieces, units);
    left_ -= units.size();
    unit_ = 0;
    ++piece_;
    return segment;
  }

 private:
  // Those of one sequence.
  struct Pieces {
    unsigned tasks;  // of each group
    unsigned parts;
    int units;  // of each, on average

    ATTENTILE_DEVICE int count(const Parameters& call) const { return call.groups * tasks * parts; }
  };

  ATTENTILE_DEVICE Pieces pieces_of(const Sequence& sequence) const {
    const int rows = sequence.queries * call_.group_heads.value();
    const int blocks = ceil_div<unsigned>(rows, kRows);
    const int before = larger(sequence.queries - call_.task_queries, 0) / 2;
    unsigned tiles = tiles_of(sequence.band_of(before, sequence.queries - 1 - before)).size();
    unsigned parts = 1;
    if (call_.batch_invariant) [[unlikely]] {
      parts = invariant_segment(call_, sequence, 0, 0).parts.count;
      tiles /= parts;
    }
    const unsigned tasks = call_.team_blocks.divide(blocks + call_.plan.team_blocks - 1).quotient;
    return {tasks, parts, static_cast<int>(tiles) + 1};
  }

  ATTENTILE_DEVICE void look_up(int item) {
    sequence_ = Sequence::at(call_, item);
    pieces_ = pieces_of(sequence_);
  }

  template <typename T>
  static ATTENTILE_DEVICE void take_from(int lane, T& value) {
    int words[sizeof(T) / sizeof(int)];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int& word : words) word = __shfl_sync(kWholeWarp, word, lane);
    memcpy(&value, words, sizeof(T));
  }

  // Each lane counts the units of `span` sequences. Then the lanes share out the sequences of the
  // one in which the run starts, until that is a single sequence.
  ATTENTILE_DEVICE void find_run() {
    int64_t start = -1;
    Range<int> sizes{INT_MAX, 0};  // of the smallest and the largest piece
    const Pieces& pieces = pieces_;
    int lane = 0;
#pragma unroll 1
    for (unsigned span = call_.items; span > 1 || start < 0;) {
      span = ceil_div<unsigned>(span, kWarpThreads);
      const int first = item_ + lane_index() * span;
      int64_t own = 0;
#pragma unroll 1
      for (int item = first; item < smaller<int>(first + span, call_.items); ++item) {
        look_up(item);
        own += int64_t{pieces.count(call_)} * pieces.units;
        if (pieces.tasks > 0)
          sizes = {smaller(sizes.begin, pieces.units), larger(sizes.end, pieces.units)};
      }
      const auto [before, total] = warp_prefix(own);
      if (start < 0) start = divide_among_teams(total, sizes);
      if (done()) return;
      lane = __popc(__ballot_sync(kWholeWarp, before + own <= start));
      start -= __shfl_sync(kWholeWarp, before, lane);
      item_ += lane * span;
    }
    take_from(lane, sequence_);
    take_from(lane, pieces_);
    piece_ = static_cast<int>(start / pieces.units);
    unit_ = static_cast<int>(start - int64_t{piece_} * pieces.units);
    if (cuts_ || unit_ == 0) return;
    left_ -= pieces.units - unit_;
    unit_ = 0;
    ++piece_;
  }

  // Returns where this team's run starts.
  ATTENTILE_DEVICE int64_t divide_among_teams(int64_t total, Range<int> sizes) {
    const LatentPlan& plan = call_.plan;
    const int64_t share = larger<int64_t>(ceil_div<int64_t>(total, plan.teams), plan.least_share);
    const int64_t start = share * team();
    left_ = smaller(share, total - start);
    share_ = static_cast<unsigned>(smaller<int64_t>(share, INT_MAX));
    const unsigned smallest = __reduce_min_sync(kWholeWarp, sizes.begin);
    const unsigned largest = __reduce_max_sync(kWholeWarp, sizes.end);
    const uint64_t most_if_whole = uint64_t{ceil_div(share_, smallest)} * largest;
    const unsigned cutting_units = LatentPlan::cutting_units(share_);
    cuts_ = plan.may_split && !call_.batch_invariant && most_if_whole > share_ + cutting_units;
    return start;
  }

  ATTENTILE_DEVICE int team() const { return call_.team_blocks.divide(block_).quotient; }

  ATTENTILE_DEVICE Segment describe(const Sequence& sequence, const Pieces& pieces,
                                    Range<int> units) const {
    const unsigned turn = piece_ % pieces.tasks;
    const unsigned part = piece_ / pieces.tasks % pieces.parts;
    const int group = piece_ / pieces.tasks / pieces.parts;
    // Early and late queries alternate, so that neighbouring causal tasks add up to the same work.
    const int task_rows = call_.plan.team_blocks * kRows;
    const int first_row = (turn % 2 != 0 ? pieces.tasks - 1 - turn / 2 : turn / 2) * task_rows;
    const int end_row =
        smaller(first_row + task_rows, sequence.queries * call_.group_heads.value());
    const Range<int> seen = sequence.band_of(call_.group_heads.divide(first_row).quotient,
                                             call_.group_heads.divide(end_row - 1).quotient);
    const int member_row = call_.team_blocks.divide(block_).remainder * kRows;

    Segment segment;
    int partial_row = member_row;
    if (call_.batch_invariant) [[unlikely]] {
      segment = invariant_segment(call_, sequence, item_, group);
      segment.keys = seen.intersect(
          cut(segment.keys, {static_cast<int>(part), static_cast<int>(part) + 1}, pieces.parts));
      segment.parts.own = part;
      partial_row += first_row;
    } else {
      segment.keys = cut(seen, units, pieces.units);
      segment.parts = parts_of_cut(call_, team(), share_, units, pieces.units);
    }
    segment.parts.first += int64_t{partial_row} * LatentPlan::kPartialPitch;
    segment.parts.second += int64_t{partial_row} * LatentPlan::kPartialPitch;
    segment.task = {sequence, item_, group, first_row + member_row,
                    clamped(end_row - first_row - member_row, 0, kRows)};
    return segment;
  }

  const Parameters& call_;
  int block_;
  bool cuts_;
  unsigned share_;
  int64_t left_;
  int item_ = 0;
  Sequence sequence_{};
  Pieces pieces_{};
  int piece_;  // among the item's
  int unit_;   // among the piece's
};

}  // namespace attentile::cuda::hopper::latent
