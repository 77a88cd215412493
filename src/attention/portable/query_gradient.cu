// The mma.sync kernels of query_gradient.cuh.
#include "attention/portable/query_gradient.cuh"

namespace attentile::cuda::lockstep {

template void launch_query_gradient<Products::mma>(const Slice&, const Sm80AttentionPlan&);

}  // namespace attentile::cuda::lockstep
