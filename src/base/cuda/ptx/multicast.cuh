// Copies that reach several blocks of a cluster, and the arrivals by which those answer.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda {

// As copy_box, to the same place and barrier in each block whose rank is a bit of `blocks`.
ATTENTILE_DEVICE void multicast_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin,
                                    Barrier& done, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item),
      "r"(done.address()), "h"(blocks)
      : "memory");
}

// If `present`, arrives at the barrier that lies in this one's place in the block of that rank.
ATTENTILE_DEVICE void arrive_in_block(Barrier& barrier, int rank, bool present) {
  asm volatile(
      "{ .reg .b32 remote; .reg .pred present;"
      "  setp.ne.b32 present, %2, 0;"
      "  mapa.shared::cluster.u32 remote, %0, %1;"
      "  @present mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier.address()),
      "r"(rank), "r"(int{present})
      : "memory");
}

}  // namespace attentile::cuda
