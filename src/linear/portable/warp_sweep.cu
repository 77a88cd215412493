// Linear attention's sweep for Ampere and later.
#include "linear/gpu/launches.hpp"
#include "linear/gpu/synchronous_sweep.cuh"
#include "linear/portable/warp_products.cuh"

namespace attentile::cuda::linear_kernels {

void launch_portable_sweep(const Sweep& sweep, void* stream) {
  with_any_element(sweep.x.view.layout.type, [&]<typename Element>() {
    launch_synchronous_sweep<WarpProducts, Element>(sweep, stream);
  });
}

}  // namespace attentile::cuda::linear_kernels
