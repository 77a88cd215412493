// The mma.sync kernels of key_gradients.cuh, and the one that finishes their sums of dQ.
#include "attention/gpu/query_sums.cuh"
#include "attention/portable/key_gradients.cuh"

namespace attentile::cuda::portable {

template void launch_key_gradients<Products::mma>(const LaunchArguments&,
                                                  const PortableAttentionPlan&);

void launch_query_sum_conversion(const LaunchArguments& args) {
  convert_query_sums(args, QuerySums(args, true), /*early=*/false);
}

}  // namespace attentile::cuda::portable
