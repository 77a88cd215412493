// Decoding on Hopper: with clusters, kernels that start early, and builds for the common widths.
#include "attention/decode/kernels.cuh"

namespace attentile::cuda::decode {

void launch_hopper(const Parameters& parameters, const GpuDecodePlan& plan, void* stream) {
  with_types(parameters, [&]<typename Element, typename Stored>() {
    if constexpr (sizeof(Element) == 2) {
      const int width = plan.fixed_width ? plan.tiles.columns : 0;
      if (width == 64) return launch_tier<Tier<Element, Stored, 64>>(parameters, plan, stream);
      if (width == 128) return launch_tier<Tier<Element, Stored, 128>>(parameters, plan, stream);
      if (width == 256) return launch_tier<Tier<Element, Stored, 256>>(parameters, plan, stream);
    }
    launch_tier<Tier<Element, Stored>>(parameters, plan, stream);
  });
}

}  // namespace attentile::cuda::decode
