// Which chunks a block of the sweep works on, and in which order.
//
// All tracks are laid end to end, and that line is cut into equal shares. A track that is cut
// passes its state from one block to the next. Each block takes its tracks from the last to the
// first, so the first part of a cut track is the first thing that one block does, and the rest is
// the last thing that the next one does. No block waits unless a track is longer than a share.
#pragma once

#include "delta/hopper/forward/parameters.cuh"

namespace attentile::cuda::delta_kernels::forward {

// Where the state comes from before a step, or goes to after it.
enum class Border : uint8_t { none, caller, other_block };

struct alignas(16) Step {
  RowSpan rows;  // of the value head
  int chunk;
  int sequence;
  int state;
  int16_t column;  // the first of the track
  Border start;
  Border end;
};
static_assert(sizeof(Step) == Plan::kStepBytes);

class Itinerary {
 public:
  ATTENTILE_DEVICE Itinerary(const Parameters& parameters, int block)
      : call_(parameters.call),
        plan_(parameters.plan),
        member_(block % plan_.team),
        per_sequence_(call_.value_heads * plan_.tracks_per_head / plan_.team) {
    const int total = call_.first_chunk(call_.sequences.count) * per_sequence_;
    const int teams = plan_.blocks / plan_.team;
    const int share = larger(plan_.least_steps, ceil_div(total, teams));
    const auto begin =
        static_cast<int>(smaller<int64_t>(int64_t{share} * (block / plan_.team), total));
    own_ = {begin, begin + smaller(share, total - begin)};
  }

  static ATTENTILE_DEVICE Step* steps_of(const Parameters& parameters, int block) {
    return reinterpret_cast<Step*>(parameters.workspace + parameters.plan.itineraries) +
           int64_t{block} * parameters.plan.most_steps;
  }

  ATTENTILE_DEVICE int size() const { return own_.size(); }

  ATTENTILE_DEVICE Step operator[](int n) const {
    const int mirrored = own_.end - 1 - n;
    const int index = call_.chunk(mirrored / per_sequence_).sequence;
    const Sequence sequence = call_.sequence(index);
    const int chunks = ceil_div(sequence.length, kChunkTokens);
    const int in_sequence = mirrored - sequence.first_chunk * per_sequence_;
    const int track_begin = mirrored - in_sequence % chunks;
    const Range<int> part{larger(own_.begin - track_begin, 0),
                          smaller(own_.end - track_begin, chunks)};
    const int chunk = part.begin + (part.end - 1 - in_sequence % chunks);
    const int track = in_sequence / chunks * plan_.team + member_;
    const int head = track / plan_.tracks_per_head;
    const int token = chunk * kChunkTokens;
    const auto border = [&](int of_part, int of_track) {
      return chunk == of_track  ? Border::caller
             : chunk == of_part ? Border::other_block
                                : Border::none;
    };
    return {{sequence.item, head, sequence.first + token,
             smaller(sequence.length - token, kChunkTokens)},
            sequence.first_chunk + chunk,
            index,
            static_cast<int>(sequence.state),
            static_cast<int16_t>(track % plan_.tracks_per_head * plan_.slices * kSliceColumns),
            border(part.begin, 0),
            border(part.end - 1, chunks - 1)};
  }

 private:
  const Call& call_;
  const Plan& plan_;
  int member_;
  int per_sequence_;  // tracks, of one member of a team
  Range<int> own_;
};

}  // namespace attentile::cuda::delta_kernels::forward
