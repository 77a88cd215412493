// The forward kernels of dense calls.
#include "attention/hopper/forward.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper {
namespace {

template <int kIndex>
using Pipeline = QueryMajorPipeline<hopper_tiles::kForwardTiles, kIndex, Pass::forward>;

template <typename Element, int kIndex, typename = SpillPolicy<Pipeline<kIndex>::kModified>>
__global__ void __launch_bounds__(Pipeline<kIndex>::Roles::kThreads, 1)
    attention_forward(const __grid_constant__ ForwardParameters parameters) {
  run_forward<Element, Pipeline<kIndex>>(parameters, parameters.inputs);
}

}  // namespace

void launch_forward(const LaunchArguments& args, const HopperLaunch& launch) {
  const ForwardParameters parameters{{args, launch, hopper_tiles::kForwardTiles[launch.tiles]},
                                     ForwardResults(args),
                                     SoftcapPolynomial(args.modifiers()),
                                     args.problem.batch_invariant && args.tile_map != nullptr};
  with_kernel<hopper_tiles::kForwardTiles.size()>(
      args.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = Pipeline<kIndex>;
        launch_kernel<attention_forward<Element, kIndex>, sizeof(Shared)>(
            launch.blocks, Shared::Roles::kThreads, args.stream, parameters);
      });
}

}  // namespace attentile::cuda::hopper
