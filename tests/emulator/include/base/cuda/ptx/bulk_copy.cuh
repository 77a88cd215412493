// Stands in for src/base/cuda/ptx/bulk_copy.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "base/cuda/ptx/cache.cuh"
#include "emulator/copy_engine.hpp"
#include "emulator/machine.hpp"

namespace attentile::cuda {

struct BoxOrigin {
  int column;
  int row;
  int head;
  int item;
};

inline void copy_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin, Barrier& done) {
  const int coordinates[] = {origin.column, origin.row, origin.head, origin.item};
  emulator::start_box_load(shared_address(shared), map, coordinates, done);
}

inline void store_box(const CUtensorMap& map, const BoxOrigin& origin, const void* shared) {
  const int coordinates[] = {origin.column, origin.row, origin.head, origin.item};
  emulator::start_box_store(map, coordinates, shared_address(shared));
}

inline void commit_bulk_stores() { emulator::close_group(emulator::Queue::bulk_stores); }

inline void prefetch_box(const CUtensorMap&, const BoxOrigin&) {}

inline void copy_bytes(void* shared, const void* global, uint32_t bytes, Barrier& done) {
  emulator::start_bulk_load(shared_address(shared), global, bytes, done);
}

inline void start_bulk_add(void* global, const void* shared, uint32_t bytes) {
  emulator::start_bulk_add(global, shared_address(shared), bytes);
  emulator::close_group(emulator::Queue::bulk_stores);
}

template <int kStillRunning = 0>
void wait_for_bulk_reads() {
  emulator::finish_groups(emulator::Queue::bulk_stores, kStillRunning);
}

inline void prefetch_tensor_map(const CUtensorMap&) {}

inline void copy_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin, Barrier& done,
                     CachePolicy) {
  copy_box(shared, map, origin, done);
}

inline void store_box(const CUtensorMap& map, const BoxOrigin& origin, const void* shared,
                      CachePolicy) {
  store_box(map, origin, shared);
}

inline void multicast_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin,
                          Barrier& done, uint16_t blocks) {
  if (blocks != 1) emulator::fault("a copy goes to a block outside the cluster");
  copy_box(shared, map, origin, done);
}

}  // namespace attentile::cuda
