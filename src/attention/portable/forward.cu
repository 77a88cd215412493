// The mma.sync kernels of forward.cuh.
#include "attention/portable/forward.cuh"

namespace attentile::cuda::portable {

template void launch_forward<Products::mma>(const LaunchArguments&, const PortableAttentionPlan&);

}  // namespace attentile::cuda::portable
