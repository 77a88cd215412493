// Decoding on Hopper: with clusters, kernels that start early, and builds for the common widths.
#include "attention/decode/kernels.cuh"
#include "base/cuda/runtime/launch_hopper.cuh"

namespace attentile::cuda::decode {
namespace {

template <typename Tier>
void launch_tier(const Parameters& parameters, const GpuDecodePlan& plan, void* stream) {
  launch_kernel<attend_shares<Tier>>(
      LaunchConfig{.blocks = plan.blocks,
                   .threads = kThreads,
                   .shared_bytes = static_cast<size_t>(plan.tiles.shared_bytes()),
                   .shared_limit = static_cast<size_t>(plan.shared_limit),
                   .cluster = larger(plan.cluster, 1),
                   .early = true},
      stream, parameters);
  if (plan.cluster > 0) return;
  launch_kernel<join_shares<typename Tier::Element>>(
      LaunchConfig{.blocks = plan.blocks, .threads = kThreads, .early = true}, stream, parameters);
}

}  // namespace

void launch_hopper(const Parameters& parameters, ElementType type, const GpuDecodePlan& plan,
                   void* stream) {
  with_any_element(type, [&]<typename Element>() {
    if constexpr (sizeof(Element) == 2) {
      const int width = plan.fixed_width ? plan.tiles.columns : 0;
      if (width == 64) return launch_tier<Tier<Element, 64>>(parameters, plan, stream);
      if (width == 128) return launch_tier<Tier<Element, 128>>(parameters, plan, stream);
      if (width == 256) return launch_tier<Tier<Element, 256>>(parameters, plan, stream);
    }
    launch_tier<Tier<Element>>(parameters, plan, stream);
  });
}

}  // namespace attentile::cuda::decode
