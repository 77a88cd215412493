// The exact route on Hopper, whose kernels start early so that a clean call hardly waits for them.
#include "attention/gpu/exact/kernels.cuh"

namespace attentile::cuda::exact {

void launch_hopper(const Call& call, int blocks, void* stream) {
  launch(call, blocks, /*early=*/true, stream);
}

}  // namespace attentile::cuda::exact
