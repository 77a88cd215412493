// The mma.sync kernels of key_gradients.cuh.
#include "attention/portable/key_gradients.cuh"

namespace attentile::cuda::portable {

template void launch_key_gradients<Products::mma>(const LaunchArguments&,
                                                  const PortableAttentionPlan&);

}  // namespace attentile::cuda::portable
