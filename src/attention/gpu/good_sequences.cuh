// Finds how many of a packed call's sequences are run: those before the first bad offset.
#pragma once

#include "attention/packed/sequences.hpp"
#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// Once the block has counted them.
ATTENTILE_DEVICE int& good_sequences() {
  __shared__ int good;
  return good;
}

// For the whole block.
ATTENTILE_DEVICE int count_good_sequences(const varlen::Sequences& sequences) {
  if (threadIdx.x == 0) good_sequences() = sequences.count;
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x; index < sequences.count; index += blockDim.x) {
    if (!sequences.is_good(index)) atomicMin(&good_sequences(), index);
  }
  __syncthreads();
  return good_sequences();
}

}  // namespace attentile::cuda
