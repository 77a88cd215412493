// The exact route on Hopper, whose kernels start early so that a clean call hardly waits for them.
#include "attention/gpu/exact/kernels.cuh"
#include "base/cuda/runtime/launch_hopper.cuh"

namespace attentile::cuda::exact {

void launch_hopper(const Call& call, int blocks, void* stream) {
  for_each_kernel(
      call.problem.pass, [&]<auto kKernel>() {
        launch_kernel<kKernel>({.blocks = blocks, .threads = kThreads, .early = true}, stream,
                               call);
      });
}

}  // namespace attentile::cuda::exact
