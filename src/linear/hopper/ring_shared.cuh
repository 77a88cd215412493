// The sweep for bfloat16, whose chunks are small enough for several to be in shared memory. A chunk
// passes through five warpgroups. Each works on a chunk of its own, so that none waits for
// another's latencies:
//
//   transfer group   copies the chunk in and makes its weights; later takes its result out
//   two key groups   apply the feature map, and hold the state's sum
//   scoring group    makes the scores and the factors of the rows
//   state group      holds the state, and makes the result
//
// A result with the features of k leaves only u to map, and has a gate. The second key group then
// takes the results out instead.
//
// The scoring group keeps away from global memory, since its fences would wait for each access.
#pragma once

#include "base/cuda/tile/ring.cuh"
#include "linear/hopper/ring_block.cuh"
#include "linear/hopper/split_vector.cuh"

namespace attentile::cuda::linear_kernels {

inline constexpr int kRingThreads = 5 * kGroupThreads;

// A result that needs no more arithmetic is rounded first, which halves its bytes.
union RingResult {
  ResultTile wide;
  SplitPanel<1> rounded;
};

template <int kPanels>
struct RingShared {
  static constexpr int kStages = 4;
  static constexpr int kBriefStages = 2;  // of what one group only hands to the next
  using Tiles = ChunkTiles<1, kPanels>;
  using Numbers = ChunkNumbers<kPanels>;

  Tiles tiles[kStages];
  SplitPanel<1> scores[kBriefStages];
  RingResult results[kBriefStages];
  Numbers numbers[kStages];
  struct {
    SplitVector to_sum;
    SplitVector key_sum[kPanels];
  } vectors[kStages];
  float denominators[kStages][kSide];
  // Of the chunks whose weights each warp of the transfer group made.
  double log2_decays[kGroupWarps];
  bool resets[kGroupWarps];
  NonFiniteFlag non_finite;

  Barrier copied[kStages];
  Ring<kStages>
      chunks;  // published by the key groups, if they have work; released by the state group
  Ring<kBriefStages> scored;
  Ring<kBriefStages> finished;

  // Each thread's copies arrive at `copied`, and so do the weights.
  ATTENTILE_DEVICE void init(bool has_weights, int key_groups) {
    non_finite = {};
    for (Barrier& barrier : copied) barrier.init(kGroupThreads + (has_weights ? 1 : 0));
    chunks.init(key_groups * kGroupWarps, kGroupWarps);
    scored.init(kGroupWarps, kGroupWarps);
    finished.init(kGroupWarps, kGroupWarps);
  }

  // Returns the chunk's slot.
  ATTENTILE_DEVICE int await_copies(uint32_t n) {
    copied[chunks.slot(n)].wait(n / kStages % 2);
    return chunks.slot(n);
  }
};

// For a warp that has read the item with ordinary loads.
template <int kStages>
ATTENTILE_DEVICE void release_after_loads(Ring<kStages>& ring, uint32_t item) {
  __syncwarp();
  ring.release(item);
}

}  // namespace attentile::cuda::linear_kernels
