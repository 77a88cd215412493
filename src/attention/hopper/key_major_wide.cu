// The key-major kernels of dense calls, for more than 128 features.
#include "attention/hopper/key_major_wide.cuh"

namespace attentile::cuda::hopper {
namespace {

template <typename Element, int kIndex, typename = SpillPolicy<KeyMajorPipeline<kIndex>::kModified>>
__global__ void __launch_bounds__(KeyMajorPipeline<kIndex>::Roles::kThreads, 1)
    attention_key_major_wide(const __grid_constant__ KeyMajorInputs inputs) {
  run_key_major_wide<Element, KeyMajorPipeline<kIndex>>(inputs);
}

}  // namespace

void launch_key_major_wide(const LaunchArguments& args, const HopperLaunch& launch) {
  const KeyMajorInputs inputs(args, launch, hopper_tiles::kKeyMajorTiles[launch.tiles]);
  with_kernel<hopper_tiles::kKeyMajorTiles.size()>(
      args.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = KeyMajorPipeline<kIndex>;
        if constexpr (Shared::kTiles.splits_roles()) {
          launch_kernel<attention_key_major_wide<Element, kIndex>, sizeof(Shared)>(
              {.blocks = launch.blocks, .threads = Shared::Roles::kThreads, .early = true},
              args.stream, inputs);
        }
      });
}

}  // namespace attentile::cuda::hopper
