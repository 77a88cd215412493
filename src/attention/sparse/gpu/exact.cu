// The exact route for listed keys, on every card.
#include "attention/sparse/gpu/exact.cuh"

namespace attentile::cuda::listed {

void launch_exact_route(const Arguments& whole) {
  using exact::Step;
  if (whole.problem.dense.pass == Pass::backward) {
    exact::launch_step<Step::records>(whole, /*early=*/false);
    exact::launch_step<Step::gradients>(whole, /*early=*/false);
  } else if (whole.plan.dense.hopper) {
    launch_early_exact_route(whole);
  } else {
    exact::launch_step<Step::outputs>(whole, /*early=*/false);
  }
}

}  // namespace attentile::cuda::listed
