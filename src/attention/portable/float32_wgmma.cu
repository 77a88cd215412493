// The plain float32 lockstep kernels. Compiled for Hopper, their products are wgmma's.
#include "attention/portable/forward.cuh"
#include "attention/portable/key_gradients.cuh"
#include "attention/portable/query_gradient.cuh"

namespace attentile::cuda::lockstep {

template void launch_forward<Products::wgmma>(const Slice&, const Sm80AttentionPlan&);
template void launch_query_gradient<Products::wgmma>(const Slice&, const Sm80AttentionPlan&);
template void launch_key_gradients<Products::wgmma>(const Slice&, const Sm80AttentionPlan&);

}  // namespace attentile::cuda::lockstep
