// Prepares the weights of all chunks at once, for calls whose sweep would leave the card half idle.
#include "delta/hopper/forward/head_weights.cuh"
#include "delta/hopper/forward/prepared_chunk.cuh"

namespace attentile::cuda::delta_kernels::forward {
namespace {

template <int kFeatures>
struct LateRows {
  std::byte unused[offsetof(Weights<kFeatures>, to_state)];
  ChunkRows<kFeatures> rows;
};

// The weights for the state take the place of q, so that four blocks fit on a multiprocessor.
template <int kFeatures>
struct Shared {
  union {
    Weights<kFeatures> weights;
    LateRows<kFeatures> late;
  };
  InverseScratch scratch;
  Gates gates;
  Barrier loaded;
};

template <typename Element, int kFeatures>
__global__ void __launch_bounds__(kGroupThreads, 4)
    head_weights_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = dynamic_shared_memory<Shared<kFeatures>>();
  const Call& call = parameters.call;
  let_next_kernel_start();
  const PreparedChunk chunk(parameters);
  if (chunk.rows.count == 0) return;
  chunk.start_loading(shared.late.rows, parameters, shared.loaded);
  const Place place;
  if (place.warp == 1 &&
      !GateReader<Element>(call, chunk.rows, place.lane).store(shared.gates, call, place.lane))
    call.raise_flag(chunk.sequence, chunk.rows.head);
  __syncthreads();
  shared.loaded.wait(0);
  HeadWeights<Element, kFeatures> weights(call, shared.late.rows, shared.weights, shared.scratch,
                                          shared.gates, 0, place);
  weights.score(chunk.rows.count);
  __syncthreads();
  weights.store_query_scores();
  weights.finish();
  start_copy_to_workspace(parameters.prepared<Weights<kFeatures>>(chunk.index, chunk.rows.head),
                          shared.weights);
  if (threadIdx.x == 0) wait_for_bulk_reads();
}

}  // namespace

void launch_head_weights(const Parameters& parameters, void* stream) {
  with_tile(parameters, [&]<typename Element, int kFeatures>() {
    launch_for_each_chunk<head_weights_kernel<Element, kFeatures>, Shared<kFeatures>>(parameters,
                                                                                      stream);
  });
}

}  // namespace attentile::cuda::delta_kernels::forward
