// A block of one warpgroup that loads and several that compute.
#pragma once

#include "base/cuda/ptx/barrier.cuh"
#include "base/tile_schedule.hpp"

namespace attentile::cuda {

template <int kGroups>
struct WarpRoles {
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kConsumerWarps = kGroups * kGroupWarps;
  // The consumers take the registers that the loaders give up.
  static constexpr int kLoaderRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : kGroups == 3 ? 160 : 112;

  // Runs load(warp) in the first four warps and compute(warp - 4) in the rest, once `shared.init()`
  // has set the barriers up.
  template <typename Shared, typename Load, typename Compute>
  static ATTENTILE_DEVICE void run(Shared& shared, Load load, Compute compute) {
    if (threadIdx.x == 0) {
      shared.init();
      fence_shared_writes();
    }
    __syncthreads();
    const int warp = warp_index();
    if (warp < kGroupWarps) {
      shrink_registers<kLoaderRegisters>();
      load(warp);
    } else {
      grow_registers<kConsumerRegisters>();
      compute(warp - kGroupWarps);
    }
  }
};

template <typename Shared>
ATTENTILE_DEVICE Shared& dynamic_shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// Makes the consumers start their products in rotation. Otherwise they fall into step, and the
// tensor cores idle while all of them take exponentials. Four groups drift apart by
// themselves, and are faster left alone.
template <int kGroups>
class Turns {
 public:
  ATTENTILE_DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  ATTENTILE_DEVICE void wait() const {
    if (kEnforced) named_barrier_sync(kFirstId + group_, 2 * kGroupThreads);
  }

  ATTENTILE_DEVICE void pass() const {
    if (!kEnforced) return;
    const int own = fresh_thread_index() / kGroupThreads - 1;
    named_barrier_arrive(kFirstId + (own == kGroups - 1 ? 0 : own + 1), 2 * kGroupThreads);
  }

 private:
  static constexpr bool kEnforced = kGroups < 4;
  static constexpr int kFirstId = 1;
  int group_;
};

// Lets the warpgroup's products see what any of its threads wrote to shared memory.
ATTENTILE_DEVICE void share_writes_in_group(int group) {
  constexpr int kFirstId = 8;
  fence_shared_writes();
  named_barrier_sync(kFirstId + group, kGroupThreads);
}

struct WorkSource {
  TileSchedule schedule;
  int* counter;  // zero at the start; null if the items are dealt

  // For a whole warp. An index past the schedule's last item ends the block's work.
  ATTENTILE_DEVICE int claim(int round) const {
    if (counter == nullptr || round == 0) return dealt_tile(round, blockIdx.x, gridDim.x);
    const int claimed = lane_index() == 0 ? atomicAdd(counter, 1) : 0;
    return gridDim.x + warp_uniform(claimed);
  }
};

}  // namespace attentile::cuda
