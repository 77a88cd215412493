// The key-major kernels of dense calls, for up to 128 features.
#include "attention/gpu/query_sums.cuh"
#include "attention/hopper/key_major_consumer.cuh"

namespace attentile::cuda::hopper {
namespace {

using Parameters = KeyMajorParameters<KeyMajorInputs>;

template <typename Element, int kIndex, typename = SpillPolicy<KeyMajorPipeline<kIndex>::kModified>>
__global__ void __launch_bounds__(KeyMajorPipeline<kIndex>::Roles::kThreads, 1)
    attention_key_major(const __grid_constant__ Parameters parameters) {
  run_key_major<Element, KeyMajorPipeline<kIndex>>(parameters);
}

}  // namespace

void launch_key_major(const LaunchArguments& args, const HopperLaunch& launch) {
  const Parameters parameters{
      {args, launch, hopper_tiles::kKeyMajorTiles[launch.tiles]}, QuerySums(args), {args, launch}};
  with_kernel<hopper_tiles::kKeyMajorTiles.size()>(
      args.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = KeyMajorPipeline<kIndex>;
        if constexpr (!Shared::kTiles.splits_roles()) {
          launch_kernel<attention_key_major<Element, kIndex>, sizeof(Shared)>(
              {.blocks = launch.blocks, .threads = Shared::Roles::kThreads, .early = true},
              args.stream, parameters);
        }
      });
}

void launch_query_sum_conversion(const LaunchArguments& args, const HopperLaunch& key_major) {
  const auto& upkeep = key_major.upkeep;
  convert_query_sums(args, QuerySums(args), /*early=*/true,
                     upkeep ? args.scratch<SumTally>(upkeep->tallies_offset) : nullptr);
}

}  // namespace attentile::cuda::hopper
