// The mma.sync kernels of tangent.cuh.
#include "attention/tangent/portable/tangent.cuh"

namespace attentile::cuda::tangent_kernels {

template void launch_tangent<Products::mma>(const Launch&);

}  // namespace attentile::cuda::tangent_kernels
