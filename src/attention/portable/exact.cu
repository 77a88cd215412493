// The exact route on every card since Ampere.
#include "attention/gpu/exact/kernels.cuh"

namespace attentile::cuda::exact {

void launch_portable(const Call& call, int blocks, void* stream) {
  launch(call, blocks, /*early=*/false, stream);
}

}  // namespace attentile::cuda::exact
