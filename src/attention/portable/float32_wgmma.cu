// The plain float32 portable kernels. Compiled for Hopper, their products are wgmma's.
#include "attention/portable/forward.cuh"
#include "attention/portable/key_gradients.cuh"
#include "attention/portable/query_gradient.cuh"

namespace attentile::cuda::portable {

template void launch_forward<Products::wgmma>(const LaunchArguments&, const PortableAttentionPlan&);
template void launch_query_gradient<Products::wgmma>(const LaunchArguments&,
                                                     const PortableAttentionPlan&);
template void launch_key_gradients<Products::wgmma>(const LaunchArguments&,
                                                    const PortableAttentionPlan&);

}  // namespace attentile::cuda::portable
