// Lets a kernel start while the one before it in the stream still runs. Before Hopper no kernel
// does, and these do nothing.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// A kernel that may have started early calls this before it touches what earlier ones read or
// write.
ATTENTILE_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start, if it was launched so, once every block has called this or ended.
ATTENTILE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace attentile::cuda
