// Decoding on every card since Ampere.
#include "attention/decode/kernels.cuh"

namespace attentile::cuda::decode {

void launch_portable(const Parameters& parameters, ElementType type, const GpuDecodePlan& plan,
                     void* stream) {
  with_any_element(
      type, [&]<typename Element>() { launch_tier<Tier<Element>>(parameters, plan, stream); });
}

}  // namespace attentile::cuda::decode
