// Kernels that take any number of tasks with a grid of bounded size.
#pragma once

#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda {

inline constexpr int kLoopThreads = 256;

// Launches enough blocks for `tasks`, or as many as a grid should have; the kernel loops.
template <auto kKernel, int kTasksOfBlock, int kThreads = kLoopThreads, typename Parameters>
void launch_for(int64_t tasks, void* stream, const Parameters& parameters) {
  if (tasks == 0) return;
  const int64_t blocks = smaller<int64_t>(ceil_div<int64_t>(tasks, kTasksOfBlock), 1 << 16);
  launch_kernel<kKernel>(blocks, kThreads, stream, parameters);
}

template <typename Body>
ATTENTILE_DEVICE void for_each_thread_task(int64_t tasks, Body body) {
  for (int64_t task = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; task < tasks;
       task += int64_t{gridDim.x} * blockDim.x) {
    body(task);
  }
}

template <typename Body>
ATTENTILE_DEVICE void for_each_warp_task(int64_t tasks, Body body) {
  const int64_t warps = blockDim.x / kWarpThreads;
  for (int64_t task = blockIdx.x * warps + warp_index(); task < tasks; task += gridDim.x * warps) {
    body(task);
  }
}

}  // namespace attentile::cuda
