// What the key-major kernel's loading warps do for the sums of dQ.
#pragma once

#include <cstdint>

#include "attention/hopper/key_major.cuh"
#include "attention/hopper/sum_upkeep.cuh"

namespace attentile::cuda::hopper {

// For one warp: has the copy engine add the tiles of dQ that the consumers stage, each a step late.
// Starting that would hold a consumer up for as long as two of its products take.
template <typename Shared>
ATTENTILE_DEVICE void add_query_gradients(Shared& shared, const QuerySums& sums,
                                          const SumUpkeep& upkeep) {
  uint32_t step = 0;
  int block = -1;  // of the step before
  const auto add_both = [&] {
#pragma unroll 1
    for (int group = 0; group < KeyMajorTiles::kGroups; ++group) {
      shared.exchange_ring.wait(2 * step + group);
      if (block >= 0 && elect_one()) {
        sums.add(block + Shared::summed_block(group), Shared::summed_panel(group),
                 shared.outgoing[group]);
      }
      __syncwarp();
      shared.exchange_ring.release(2 * step + group);
    }
  };
  int earlier_stream = -1;
  follow_work(shared.works, shared.work_ring, [&](const auto& work, uint32_t) {
    for (const uint32_t end = step + work.steps; step != end; ++step) {
      const int next = shared.headers[shared.query_ring.wait(step)].first_block;
      __syncwarp();
      shared.query_ring.release(step);
      add_both();
      block = next;
      if (earlier_stream >= 0 && elect_one()) upkeep.finish_work(earlier_stream);
      earlier_stream = -1;
    }
    earlier_stream = upkeep.stream_of(work);
  });
  if (step > 0) add_both();
}

// The warps that pick the work and load the keys are idle until a work is nearly done.
template <typename Element, typename Shared>
struct SumChores {
  const Shared& shared;
  const SumUpkeep& upkeep;
  SumUpkeep::Progress rounded{static_cast<int>(blockIdx.x)};

  ATTENTILE_DEVICE void before_work(const auto& work) {
    upkeep.ensure_zeroed(upkeep.stream_of(work));
  }

  ATTENTILE_DEVICE void after_picking(const auto& work, uint32_t round) {
    upkeep.zero_ahead(upkeep.stream_of(work), [&] { return nearly_done(round); });
  }

  ATTENTILE_DEVICE void after_loading_keys(uint32_t round) {
    upkeep.round_behind<Element>(rounded, [&] { return nearly_done(round); });
  }

  ATTENTILE_DEVICE bool nearly_done(uint32_t round) const {
    return __any_sync(kWholeWarp, shared.nearly_done_works > round);
  }
};

}  // namespace attentile::cuda::hopper
