// The plain float32 kernels of tangent.cuh. Compiled for Hopper, their products are wgmma's.
#include "attention/tangent/portable/tangent.cuh"

namespace attentile::cuda::tangent_kernels {

template void launch_tangent<Products::wgmma>(const Launch&);

}  // namespace attentile::cuda::tangent_kernels
