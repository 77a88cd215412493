// Stands in for src/base/cuda/ptx/barrier.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"
#include "emulator/copy_engine.hpp"

namespace attentile::cuda {

inline unsigned fresh_thread_index() { return threadIdx.x; }

inline bool elect_one() {
  __syncwarp();
  return lane_index() == 0;
}

struct alignas(8) Barrier : emulator::MemoryBarrier {
  void arrive() { MemoryBarrier::arrive(0); }
  void arrive_expecting(uint32_t bytes) { MemoryBarrier::arrive(bytes); }
  uint32_t address() const { return shared_address(this); }
};
static_assert(sizeof(Barrier) == 8);

inline void named_barrier_sync(int id, int threads) {
  emulator::arrive_at_barrier(id, threads, true);
}

inline void named_barrier_arrive(int id, int threads) {
  __syncwarp();
  emulator::arrive_at_barrier(id, threads, false);
}

inline void fence_shared_writes() {}

template <int kRegisters>
void shrink_registers() {}

template <int kRegisters>
void grow_registers() {}

}  // namespace attentile::cuda
