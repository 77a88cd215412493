// Decoding on every card since Ampere.
#include "attention/decode/kernels.cuh"

namespace attentile::cuda::decode {

void launch_portable(const Parameters& parameters, const GpuDecodePlan& plan, void* stream) {
  with_types(parameters, [&]<typename Element, typename Stored>() {
    launch_tier<Tier<Element, Stored>>(parameters, plan, stream);
  });
}

}  // namespace attentile::cuda::decode
