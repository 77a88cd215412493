// Moves a slice's values into shared memory, and its results out of the same place.
#pragma once

#include "delta/hopper/forward/sweep_shared.cuh"

namespace attentile::cuda::delta_kernels::forward {

class SliceTransfers {
 public:
  template <int kFeatures>
  ATTENTILE_DEVICE SliceTransfers(const Parameters& parameters, SweepTiles<kFeatures>& tiles,
                                  SweepControl<kFeatures>& control, int group)
      : parameters_(parameters),
        tiles_(tiles.values[group]),
        loaded_(control.values_loaded[group]),
        group_(group) {}

  ATTENTILE_DEVICE SquareTile& tile(unsigned n) const { return tiles_[n % 2]; }
  ATTENTILE_DEVICE void wait_for_values(unsigned n) const { loaded_[n % 2].wait(n / 2 % 2); }

  // For the thread that calls start_store. It first waits until the tile's last results have left.
  ATTENTILE_DEVICE void start_load(const Step& step, unsigned n) const {
    wait_for_bulk_reads();
    loaded_[n % 2].arrive_expecting(sizeof(SquareTile));
    copy_box(&tile(n), parameters_.v, origin_of(step), loaded_[n % 2]);
  }

  // For one thread, and a whole chunk.
  ATTENTILE_DEVICE void start_store(const Step& step, unsigned n) const {
    store_box(parameters_.out, origin_of(step), &tile(n));
    commit_bulk_stores();
  }

  // For a chunk of fewer tokens, since the copy engine would go on into the next sequence.
  template <int kThreads>
  ATTENTILE_DEVICE void store_some(const Step& step, unsigned n, int count) const {
    const Call& call = parameters_.call;
    const BoxOrigin origin = origin_of(step);
    const int thread = fresh_thread_index() % kThreads;
    const int column = origin.column + thread % 8 * 8;
#pragma unroll 1
    for (int first = 0; first < count; first += kThreads / 8) {
      const int token = first + thread / 8;
      if (token < count && column < call.value_columns) {
        auto* const row = call.out.row<uint16_t>(origin.item, origin.head, origin.row + token);
        *reinterpret_cast<uint4*>(row + column) = *reinterpret_cast<const uint4*>(
            tile(n).panels[0] + swizzled_offset(kChunkTokens, token, thread % 8));
      }
    }
  }

 private:
  ATTENTILE_DEVICE BoxOrigin origin_of(const Step& step) const {
    return {step.column + group_ * kSliceColumns, step.rows.first, step.rows.head, step.rows.item};
  }

  const Parameters& parameters_;
  SquareTile* tiles_;
  Barrier* loaded_;
  int group_;
};

}  // namespace attentile::cuda::delta_kernels::forward
