// The kernels for the queries' gradient alone, of dense calls.
#include "attention/hopper/query_gradient.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::hopper {
namespace {

template <int kIndex>
using Pipeline = QueryMajorPipeline<hopper_tiles::kQueryGradientTiles, kIndex, Pass::backward>;

template <typename Element, int kIndex, typename = SpillPolicy<Pipeline<kIndex>::kModified>>
__global__ void __launch_bounds__(Pipeline<kIndex>::Roles::kThreads, 1)
    attention_query_gradient(const __grid_constant__ QueryGradientParameters parameters) {
  run_query_gradient<Element, Pipeline<kIndex>>(parameters, parameters.inputs);
}

}  // namespace

void launch_query_gradient(const LaunchArguments& args, const HopperLaunch& launch) {
  const QueryGradientParameters parameters{
      {args, launch, hopper_tiles::kQueryGradientTiles[launch.tiles]}, args.grad_q()};
  with_kernel<hopper_tiles::kQueryGradientTiles.size()>(
      args.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = Pipeline<kIndex>;
        launch_kernel<attention_query_gradient<Element, kIndex>, sizeof(Shared)>(
            launch.blocks, Shared::Roles::kThreads, args.stream, parameters);
      });
}

}  // namespace attentile::cuda::hopper
