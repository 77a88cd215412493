// The keys of a stretch of one list, in its order, but without those that no kept row sees.
#pragma once

#include "attention/sparse/gpu/list_work.cuh"
#include "attention/sparse/hopper/gathered/tiles.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::listed::gathered {

ATTENTILE_DEVICE Row kept_row(const ListWork& work, int row) {
  const Row found = work.row_at(row);
  return {found.head, row < work.rows() ? found.query : -1};
}

ATTENTILE_DEVICE Range<int> keys_of(const ListInputs& inputs, int item, Row row) {
  return row.query >= 0 ? inputs.geometry.keys_of(item, row.head, row.query) : Range<int>{};
}

// It lies in shared memory.
template <int kWarps>
class KeyChunk {
 public:
  static constexpr int kPositions = 1024;

  // For the whole block. `own` is the range of the row that this lane follows.
  ATTENTILE_DEVICE void set_ranges(Range<int> own) {
    const Range<int> seen = warp_bounding_range(own);
    if (lane_index() == 0) seen_[threadIdx.x / kWarpThreads] = seen;
    __syncthreads();
  }

  // For the whole block. Returns the number of steps, the last of which ends in void keys.
  ATTENTILE_DEVICE int fill(const ListWork& work, int first) {
    constexpr int kBatch = kPositions / kWarps / kWarpThreads;
    const int warp = threadIdx.x / kWarpThreads;
    int keys[kBatch];
    work.look_up(keys, first + warp * kBatch * kWarpThreads,
                 warp_bounding_range(seen_[lane_index() % kWarps]));
    int count = 0;
#pragma unroll
    for (const int key : keys) count += __popc(__ballot_sync(kWholeWarp, key >= 0));
    if (lane_index() == 0) counts_[warp] = count;
    __syncthreads();
    int place = 0;
    int total = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      place += other < warp ? counts_[other] : 0;
      total += counts_[other];
    }
#pragma unroll
    for (const int key : keys) {
      const unsigned lanes = __ballot_sync(kWholeWarp, key >= 0);
      if (key >= 0) keys_[place + __popc(lanes & (1U << lane_index()) - 1)] = key;
      place += __popc(lanes);
    }
    if (threadIdx.x < (-total & kRows - 1)) keys_[total + threadIdx.x] = Lists::kVoid;
    __syncthreads();
    return warp_uniform(ceil_div(total, int{kRows}));
  }

  ATTENTILE_DEVICE const int* of_step(int step) const { return keys_ + step * kRows; }

  // For a warpgroup. `first` is the row of key 0.
  template <typename Element, typename Copy>
  ATTENTILE_DEVICE void gather(int step, uint32_t tile, int panels, const GlobalRows& tensor,
                               const Element* first, Copy copy) const {
    gather_keys<Element, kRows>(
        tile, 0, panels, tensor, first, [&](int row) { return of_step(step)[row]; }, copy);
  }

 private:
  alignas(8) int keys_[kPositions];
  Range<int> seen_[kWarps];
  int counts_[kWarps];
};

}  // namespace attentile::cuda::listed::gathered
