// Decoding on every card since Ampere.
#include "attention/decode/kernels.cuh"

namespace attentile::cuda::decode {

void launch_portable(const Parameters& parameters, ElementType type, const GpuDecodePlan& plan,
                     void* stream) {
  with_any_element(type, [&]<typename Element>() {
    launch_kernel<attend_shares<Tier<Element>>>(plan.blocks, kThreads, plan.tiles.shared_bytes(),
                                                plan.shared_limit, stream, parameters);
    if (plan.cluster > 0) return;
    launch_kernel<join_shares<Element>>(plan.blocks, kThreads, stream, parameters);
  });
}

}  // namespace attentile::cuda::decode
