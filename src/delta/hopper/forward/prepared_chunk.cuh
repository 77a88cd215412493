// For the kernels that prepare chunks. Each of their blocks is one warpgroup, and takes one chunk
// of one head.
#pragma once

#include "base/cuda/ptx/bulk_store.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "delta/hopper/forward/parameters.cuh"

namespace attentile::cuda::delta_kernels::forward {

struct PreparedChunk {
  int index;
  int sequence;
  RowSpan rows;  // of the value head; none if the block has no chunk

  ATTENTILE_DEVICE explicit PreparedChunk(const Parameters& parameters) {
    const auto [number, head] = parameters.value_heads.divide(blockIdx.x);
    const Chunk chunk = parameters.call.chunk(number);
    index = number;
    sequence = chunk.sequence;
    rows = {chunk.item, head, chunk.first, warp_uniform(chunk.count)};
  }

  // A barrier of the block must come before the wait.
  template <int kFeatures>
  ATTENTILE_DEVICE void start_loading(ChunkRows<kFeatures>& tiles, const Parameters& parameters,
                                      Barrier& done) const {
    if (warp_index() == 0 && elect_one()) {
      done.init(1);
      fence_shared_writes();
      done.arrive_expecting(sizeof tiles);
      tiles.load(parameters, rows, done);
    }
  }
};

// For the whole block. Its first thread must later wait for the bulk reads.
template <typename T>
ATTENTILE_DEVICE void start_copy_to_workspace(std::byte* target, const T& source) {
  fence_shared_writes();
  __syncthreads();
  if (threadIdx.x != 0) return;
  store_bytes(target, shared_address(&source), sizeof source);
  commit_bulk_stores();
}

template <auto kKernel, typename Shared>
void launch_for_each_chunk(const Parameters& parameters, void* stream) {
  const int64_t blocks = int64_t{parameters.call.most_chunks} * parameters.call.value_heads;
  launch_kernel<kKernel, sizeof(Shared)>(blocks, kGroupThreads, stream, parameters);
}

}  // namespace attentile::cuda::delta_kernels::forward
