// Stands in for src/base/cuda/ptx/cluster.cuh. Every cluster is one block.
#pragma once

namespace attentile::cuda {

inline void sync_cluster() { __syncthreads(); }
inline void share_in_cluster() { __syncthreads(); }
inline void wait_for_cluster() { __syncthreads(); }

template <typename T>
T* in_block(T* own, int rank) {
  if (rank != 0) emulator::fault("a block outside the cluster");
  return own;
}

}  // namespace attentile::cuda
