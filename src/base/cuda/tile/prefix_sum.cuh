// Prefix sums over the threads of a warp or of a block. Every one of them must take part.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

template <typename T>
struct Prefix {
  T before;  // the sum over the earlier threads
  T total;
};

// The sum over this lane and the earlier ones.
template <typename T>
ATTENTILE_DEVICE T warp_running_sum(T sum) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum;
}

template <typename T>
ATTENTILE_DEVICE Prefix<T> warp_prefix(T value) {
  const T sum = warp_running_sum(value);
  return {sum - value, __shfl_sync(kWholeWarp, sum, kWarpThreads - 1)};
}

// It is also a block barrier.
template <int kBlockWarps, typename T>
ATTENTILE_DEVICE Prefix<T> block_prefix(T value) {
  __shared__ T warp_totals[kBlockWarps];
  const int warp = warp_index();
  const Prefix<T> own = warp_prefix(value);
  if (lane_index() == 0) warp_totals[warp] = own.total;
  __syncthreads();
  const Prefix<T> warps = warp_prefix(lane_index() < kBlockWarps ? warp_totals[lane_index()] : 0);
  __syncthreads();
  return {own.before + __shfl_sync(kWholeWarp, warps.before, warp), warps.total};
}

}  // namespace attentile::cuda
