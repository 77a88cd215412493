// The mma.sync kernels of query_gradient.cuh.
#include "attention/portable/query_gradient.cuh"

namespace attentile::cuda::portable {

template void launch_query_gradient<Products::mma>(const LaunchArguments&,
                                                   const PortableAttentionPlan&);

}  // namespace attentile::cuda::portable
