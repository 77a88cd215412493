// Stands in for src/base/cuda/ptx/cluster.cuh. Every cluster is one block.
#pragma once

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

inline void sync_cluster() { __syncthreads(); }
inline void share_in_cluster() { __syncthreads(); }
inline void wait_for_cluster() { __syncthreads(); }

template <typename T>
T* in_block(T* own, int rank) {
  if (rank != 0) emulator::fault("a block outside the cluster");
  return own;
}

inline void arrive_in_block(Barrier& barrier, int rank, bool present) {
  if (!present) return;
  if (rank != 0) emulator::fault("an arrival goes to a block outside the cluster");
  barrier.arrive();
}

}  // namespace attentile::cuda
