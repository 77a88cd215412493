// The forward pass's exact route on Hopper, which starts early so that a step of decoding hardly
// waits for it.
#include "attention/sparse/gpu/exact.cuh"

namespace attentile::cuda::listed {

void launch_early_exact_route(const Arguments& whole) {
  exact::launch_step<exact::Step::outputs>(whole, /*early=*/true);
}

}  // namespace attentile::cuda::listed
