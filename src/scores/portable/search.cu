// Sparse scores with mma.sync.
#include "scores/gpu/search.cuh"

namespace attentile::cuda::scores_kernels {

void launch_portable_search(const Search& search, int64_t blocks, void* stream) {
  launch_search(search, blocks, stream);
}

}  // namespace attentile::cuda::scores_kernels
