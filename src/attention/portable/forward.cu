// The mma.sync kernels of forward.cuh.
#include "attention/portable/forward.cuh"

namespace attentile::cuda::lockstep {

template void launch_forward<Products::mma>(const Slice&, const Sm80AttentionPlan&);

}  // namespace attentile::cuda::lockstep
