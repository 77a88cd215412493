// The exact route on every card since Ampere.
#include "attention/gpu/exact/kernels.cuh"

namespace attentile::cuda::exact {

void launch_portable(const Call& call, int blocks, void* stream) {
  for_each_kernel(
      call.problem.pass, [&]<auto kKernel>() {
        launch_kernel<kKernel>(blocks, kThreads, stream, call);
      });
}

}  // namespace attentile::cuda::exact
