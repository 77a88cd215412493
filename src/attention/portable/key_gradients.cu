// The mma.sync kernels of key_gradients.cuh.
#include "attention/portable/key_gradients.cuh"

namespace attentile::cuda::lockstep {

template void launch_key_gradients<Products::mma>(const Slice&, const Sm80AttentionPlan&);

}  // namespace attentile::cuda::lockstep
