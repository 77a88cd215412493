// Stands in for src/base/cuda/ptx/multicast.cuh, in clusters of one block.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/bulk_copy.cuh"
#include "emulator/machine.hpp"

namespace attentile::cuda {

inline void multicast_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin,
                          Barrier& done, uint16_t blocks) {
  if (blocks != 1) emulator::fault("a copy goes to a block outside the cluster");
  copy_box(shared, map, origin, done);
}

inline void arrive_in_block(Barrier& barrier, int rank, bool present) {
  if (!present) return;
  if (rank != 0) emulator::fault("an arrival goes to a block outside the cluster");
  barrier.arrive();
}

}  // namespace attentile::cuda
