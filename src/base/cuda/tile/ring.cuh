// A queue of slots in shared memory, from the warps that fill them to the warps that use them.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

// Each side numbers the items from 0 and keeps its own count. The slots lie elsewhere, because
// tiles need more alignment than barriers can fill.
template <int kStages>
class Ring {
 public:
  // Writers and readers are counted in arrivals: one for each warp, or lone thread.
  ATTENTILE_DEVICE void init(int writers, int readers) {
    for (Barrier& barrier : full_) barrier.init(writers);
    for (Barrier& barrier : empty_) barrier.init(readers);
  }

  static ATTENTILE_DEVICE int slot(uint32_t item) { return item % kStages; }

  // Waits until the item's slot is free, and returns it.
  ATTENTILE_DEVICE int acquire(uint32_t item) {
    empty_[slot(item)].wait(parity(item) ^ 1);
    return slot(item);
  }

  // For one thread: the item is ready once copies of `bytes` have reported to the result.
  ATTENTILE_DEVICE Barrier& expect(uint32_t item, uint32_t bytes) {
    full_[slot(item)].arrive_expecting(bytes);
    return full_[slot(item)];
  }

  // For a warp that has written its part with ordinary stores.
  ATTENTILE_DEVICE void publish(uint32_t item) {
    __syncwarp();
    if (lane_index() == 0) full_[slot(item)].arrive();
  }

  // For writers whose threads each arrive by themselves.
  ATTENTILE_DEVICE Barrier& ready(uint32_t item) { return full_[slot(item)]; }

  // Waits until the item is ready, and returns its slot.
  ATTENTILE_DEVICE int wait(uint32_t item) {
    full_[slot(item)].wait(parity(item));
    return slot(item);
  }

  // For a warp all of whose reads are over, as they are after a wait for its products.
  ATTENTILE_DEVICE void release(uint32_t item) {
    if (lane_index() == 0) release_alone(item);
  }

  ATTENTILE_DEVICE void release_alone(uint32_t item) { empty_[slot(item)].arrive(); }

 private:
  static ATTENTILE_DEVICE uint32_t parity(uint32_t item) { return item / kStages % 2; }

  Barrier full_[kStages];
  Barrier empty_[kStages];
};

// ptxas moves the wait for a product to the top of its basic block, ahead of arithmetic that was
// meant to overlap with it. Waiting again for an item that is already there costs almost nothing,
// and ends the block. Forcing all of the arithmetic on `tile` ahead of the wait is slower.
template <typename Tile, int kStages>
ATTENTILE_DEVICE void hold_back_wait(Tile& tile, Ring<kStages>& ring, uint32_t held_item) {
  tile.pin_all();
  ring.wait(held_item);
}

}  // namespace attentile::cuda
