// Sparse scores with wgmma.
#include "scores/gpu/search.cuh"

namespace attentile::cuda::scores_kernels {

void launch_hopper_search(const Search& search, int64_t blocks, void* stream) {
  launch_search(search, blocks, stream);
}

}  // namespace attentile::cuda::scores_kernels
