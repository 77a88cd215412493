// Blocks that run side by side and read each other's shared memory. Before Hopper a cluster is
// always one block.
#pragma once

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

// A barrier for all threads of the cluster, behind which they see each other's writes.
ATTENTILE_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// The same for writes to the block's own shared memory alone, which need no costly fence.
ATTENTILE_DEVICE void share_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
#else
  sync_cluster();
#endif
}

// The same with no fence. It keeps a block alive for as long as others read from it.
ATTENTILE_DEVICE void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
#endif
}

// The same place in the shared memory of the cluster's block number `rank`.
template <typename T>
ATTENTILE_DEVICE T* in_block(T* own, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
#endif
  return own;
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
