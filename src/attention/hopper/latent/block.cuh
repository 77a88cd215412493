// What the warps of a latent block share: its memory, and the barriers that order its use.
//
// A row of 576 features is a front half, a back half and a tail of 64, which holds no value. Halves
// pass through one ring: for each piece of work first the queries' front, which goes on into
// registers, and then the front and the back of each tile of keys. The keys' tail travels with
// their back, and once the scores are known the tile's weights take its place. Listed keys may have
// values of their own, whose front and back then follow those of each tile.
#pragma once

#include <cstdint>

#include "attention/hopper/latent/schedule.cuh"
#include "base/cuda/ptx/cluster.cuh"
#include "base/cuda/ptx/gather.cuh"
#include "base/cuda/tile/register_tile.cuh"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/shared_tile.cuh"

namespace attentile::cuda::hopper::latent {

inline constexpr int kHalfColumns = LatentPlan::kValueFeatures / 2;
inline constexpr int kCopyingWarps = kGroupWarps - 1;

using Half = SharedTile<kRows, kHalfColumns>;
using NarrowHalf = SharedTile<kRows, kHalfColumns / 2>;  // as float8 arrives
using Tail = SharedTile<kRows, kPanelColumns>;
static_assert(kRows == kKeys && 2 * kHalfColumns + kPanelColumns == LatentPlan::kKeyFeatures);

// A place in a ring.
template <int kSlots>
struct Cursor {
  int slot = 0;
  uint32_t parity = 0;

  static ATTENTILE_DEVICE Cursor at(uint32_t item) {
    return {static_cast<int>(item % kSlots), item / kSlots % 2};
  }

  ATTENTILE_DEVICE Cursor take() {
    const Cursor taken = *this;
    slot = slot + 1 == kSlots ? 0 : slot + 1;
    parity ^= slot == 0 ? 1 : 0;
    return taken;
  }
};

struct Work {
  Segment segment;
  int steps;          // at least 1, or 0 when there is no more work
  int first_key;      // of the first tile
  Range<int> common;  // the keys that all its rows see
  float scale;        // of its scores
  float value_scale;
  bool evicts_first;  // whether its keys are the first to leave the L2 cache
  bool spoiled;       // by a bad length, page or scale

  // For the rows' sums, once they are whole.
  alignas(8) float factors[kRows];
  Barrier finished;
};

struct Block {
  static constexpr int kHalfSlots = 5;
  // A tile's tail needs no barrier: when its front has a slot, the third tile before it has gone.
  static constexpr int kTileSlots = 3;
  static constexpr int kWorkSlots = 3;
  using HalfCursor = Cursor<kHalfSlots>;
  using TileCursor = Cursor<kTileSlots>;

  Half halves[kHalfSlots];
  Tail tails[kTileSlots];
  Half query_back;  // these two arrive with the back of the work's first keys
  Tail query_tail;

  Work works[kWorkSlots];
  // For the sums so far, before a tile's weights are added.
  alignas(8) float corrections[kTileSlots][kRows];

  Barrier narrow[kHalfSlots];  // over a float8 cache, the summers take each half from here to full
  Barrier full[kHalfSlots];
  Barrier empty[kHalfSlots];
  Barrier weighed[kTileSlots];
  Barrier back_due[kTileSlots];  // the weights may now be multiplied by the back
  Barrier queries_read;
  Ring<kWorkSlots> work_ring;

  // Of listed keys: a bit for each that its rows see. They arrive with the tile's front.
  uint64_t seen[kTileSlots];

  ATTENTILE_DEVICE void init(const auto& call) {
    for (Barrier& barrier : narrow) barrier.init(kCopyingWarps);
    for (Barrier& barrier : full) barrier.init(call.float8 ? kGroupWarps : kCopyingWarps);
    for (Barrier& barrier : empty) barrier.init(call.plan.cluster * kGroupWarps);
    for (Barrier& barrier : weighed) barrier.init(kGroupWarps);
    for (Barrier& barrier : back_due) barrier.init(kGroupWarps);
    for (Work& work : works) work.finished.init(kGroupWarps);
    queries_read.init(kGroupWarps);
    work_ring.init(1, kCopyingWarps + 3 * kGroupWarps);
  }

  // For each warp of the half's last reader. Every block of the cluster writes to the slot.
  ATTENTILE_DEVICE void release_half(int slot, int cluster) {
    arrive_in_block(empty[slot], lane_index() & (cluster - 1), lane_index() < cluster);
  }

  // For a warp: calls visit(work, round) for each piece of work.
  template <typename Visit>
  ATTENTILE_DEVICE void follow_work(Visit visit) {
#pragma unroll 1
    for (uint32_t round = 0;; ++round) {
      Work& work = works[work_ring.wait(round)];
      if (warp_uniform(work.steps) == 0) return;
      visit(work, round);
      __syncwarp();
      work_ring.release(warp_uniform(round));
    }
  }
};

// The numbers of this thread's two rows, among those of a block.
ATTENTILE_DEVICE float2& row_pair(float* numbers) {
  return reinterpret_cast<float2*>(numbers)[threadIdx.x % kGroupThreads / 4];
}

// The inverse of Fragments::store.
template <typename Element, int kColumns>
ATTENTILE_DEVICE void load_fragments(Fragments<Element, kColumns>& target,
                                     const SharedTile<kRows, kColumns>& tile) {
  const unsigned thread = threadIdx.x % kGroupThreads;
  const int row = thread / kWarpThreads * 16 + thread % 16;
  const int first = swizzled_offset(kRows, row, thread % kWarpThreads / 16);
#pragma unroll
  for (int step = 0; step < target.kSteps; ++step) {
    load_matrices(target.words + 4 * step,
                  tile.address() + (first ^ (step % 4 * 32)) + step / 4 * sizeof(Tail));
  }
}

// `seen` has a bit for each key of a tile, and the column counts from thread_first_column().
ATTENTILE_DEVICE bool sees(uint64_t seen, int column) {
  const auto word = static_cast<uint32_t>(seen >> column / 32 * 32);
  return (word >> thread_first_column() >> column % 32 & 1) != 0;
}

// For a warp, whose earlier writes go with its arrival.
ATTENTILE_DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier.arrive();
}

}  // namespace attentile::cuda::hopper::latent
