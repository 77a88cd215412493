// The forward pass and the queries' gradient: the dense kernels' consumers, fed with listed chunks.
#include "attention/hopper/forward.cuh"
#include "attention/hopper/query_gradient.cuh"
#include "attention/sparse/hopper/blocks/chunk_pipeline.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::listed::blocks {
namespace {

using blocks_tiles::kForwardTiles;
using blocks_tiles::kQueryGradientTiles;

template <typename DenseParameters>
struct Parameters {
  DenseParameters dense;
  OrderedSource source;
  ChunkLists lists;

  ATTENTILE_DEVICE ChunkInputs inputs() const { return {dense.inputs, source, lists}; }
};

using ForwardParameters = Parameters<hopper::ForwardParameters>;
using GradientParameters = Parameters<hopper::QueryGradientParameters>;

template <int kIndex>
using ForwardPipeline = ChunkPipeline<kForwardTiles, kIndex, Pass::forward>;
template <int kIndex>
using GradientPipeline = ChunkPipeline<kQueryGradientTiles, kIndex, Pass::backward>;

template <typename Element, int kIndex>
__global__ void __launch_bounds__(ForwardPipeline<kIndex>::Roles::kThreads,
                                  ForwardPipeline<kIndex>::kResidents)
    attention_blocks_forward(const __grid_constant__ ForwardParameters parameters) {
  hopper::run_forward<Element, ForwardPipeline<kIndex>>(parameters.dense, parameters.inputs());
}

template <typename Element, int kIndex>
__global__ void __launch_bounds__(GradientPipeline<kIndex>::Roles::kThreads,
                                  GradientPipeline<kIndex>::kResidents)
    attention_blocks_query_gradient(const __grid_constant__ GradientParameters parameters) {
  hopper::run_query_gradient<Element, GradientPipeline<kIndex>>(parameters.dense,
                                                                parameters.inputs());
}

// The copy engine's boxes of keys and values are chunks.
hopper::QueryMajorInputs dense_inputs(const LaunchArguments& args, const HopperLaunch& launch,
                                      hopper_tiles::QueryMajorTiles tiles) {
  tiles.keys = kChunkKeys;
  return {args, launch, tiles};
}

}  // namespace

void launch_forward(const Arguments& args, const BlocksPlan& plan) {
  const LaunchArguments& dense = args.dense;
  const HopperLaunch& launch = plan.query_major->dense;
  const ForwardParameters parameters{
      {dense_inputs(dense, launch, kForwardTiles[launch.tiles]), hopper::ForwardResults(dense),
       hopper::SoftcapPolynomial(dense.modifiers()), /*zeroes_spare_queries=*/false},
      {dense, *plan.query_major},
      {dense, plan}};
  with_kernel<kForwardTiles.size()>(
      dense.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = ForwardPipeline<kIndex>;
        launch_kernel<attention_blocks_forward<Element, kIndex>, sizeof(Shared)>(
            {.blocks = launch.blocks, .threads = Shared::Roles::kThreads, .early = true},
            dense.stream, parameters);
      });
}

// It must not start early, as the key-major kernel may follow at once and waits for nothing.
void launch_query_gradient(const Arguments& args, const BlocksPlan& plan) {
  const LaunchArguments& dense = args.dense;
  const HopperLaunch& launch = plan.query_major->dense;
  const GradientParameters parameters{
      {dense_inputs(dense, launch, kQueryGradientTiles[launch.tiles]), dense.grad_q()},
      {dense, *plan.query_major},
      {dense, plan}};
  with_kernel<kQueryGradientTiles.size()>(
      dense.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = GradientPipeline<kIndex>;
        launch_kernel<attention_blocks_query_gradient<Element, kIndex>, sizeof(Shared)>(
            launch.blocks, Shared::Roles::kThreads, dense.stream, parameters);
      });
}

}  // namespace attentile::cuda::listed::blocks
