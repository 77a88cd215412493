// Walks the tiles that are not wholly hidden.
#pragma once

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda::portable {

struct Step {
  int index;
  int flags;  // TileFlags; 0 after the last step

  ATTENTILE_DEVICE bool live() const { return flags != 0; }
};

// The lanes of a warp look at 32 candidates at once, so a step rarely waits for global memory.
// Every warp of a block walks by itself, and finds the same steps.
class LiveSteps {
 public:
  ATTENTILE_DEVICE explicit LiveSteps(int begin) : base_(begin - kWarpThreads) {}

  // flags_of(index) gives the TileFlags of a candidate before `end`.
  template <typename FlagsOf>
  ATTENTILE_DEVICE Step next(int end, FlagsOf flags_of) {
    // The first live lane and its flags come from one reduction, which the compiler knows to be the
    // same in all lanes: what is derived from it can live in uniform registers.
    unsigned first;
    while ((first = __reduce_min_sync(kWholeWarp, own_)) == kNone) {
      if (end - kWarpThreads <= base_) return {end, 0};
      base_ += kWarpThreads;
      const unsigned lane = fresh_thread_index() % kWarpThreads;
      const int flags = static_cast<int>(lane) < end - base_ ? flags_of(base_ + lane) : 0;
      own_ = flags != 0 ? lane * kFlagValues + flags : kNone;
      __syncwarp();
    }
    own_ = own_ == first ? kNone : own_;
    return {base_ + static_cast<int>(first / kFlagValues), static_cast<int>(first % kFlagValues)};
  }

 private:
  static constexpr unsigned kNone = ~0U;
  static constexpr unsigned kFlagValues = 8;

  int base_;
  unsigned own_ = kNone;
};

}  // namespace attentile::cuda::portable
