// Blocks of threads with one consumer, for lists whose blocks have rows for only one. Two of
// them share a multiprocessor, so that one's products still run under the other's exponentials.
#pragma once

#include <type_traits>

#include "attention/sparse/blocks_tiles.hpp"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda {

template <>
class Turns<1> {
 public:
  ATTENTILE_DEVICE explicit Turns(int /*group*/) {}
  ATTENTILE_DEVICE void wait() const {}
  ATTENTILE_DEVICE void pass() const {}
};

namespace listed::blocks {

// As WarpRoles, with half of a multiprocessor's registers and shared memory.
struct LoneRoles {
  static_assert(blocks_tiles::kLoneResidents == 2);
  static constexpr int kThreads = 2 * kGroupThreads;
  static constexpr int kConsumerWarps = kGroupWarps;

  template <typename Shared>
  static ATTENTILE_DEVICE void run(Shared& shared, auto load, auto compute) {
    static_assert(sizeof(Shared) <= 113 * 1024);
    if (threadIdx.x == 0) {
      shared.init();
      fence_shared_writes();
    }
    __syncthreads();
    if (const int warp = warp_index(); warp < kGroupWarps) {
      shrink_registers<40>();
      load(warp);
    } else {
      grow_registers<216>();
      compute(warp - kGroupWarps);
    }
  }
};

template <int kGroups>
using RolesOf = std::conditional_t<kGroups == 1, LoneRoles, WarpRoles<kGroups>>;

}  // namespace listed::blocks
}  // namespace attentile::cuda
