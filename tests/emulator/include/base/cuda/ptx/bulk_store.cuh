// Stands in for src/base/cuda/ptx/bulk_store.cuh.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda {

inline void store_bytes(void* global, uint32_t shared, uint32_t bytes) {
  if (bytes % 16 != 0) emulator::fault("the size of a bulk copy is no multiple of 16");
  emulator::require_alignment(global, 16);
  const std::byte* const source = emulator::shared_memory(shared, bytes, 16);
  emulator::enqueue(emulator::Queue::bulk_stores, [=] { std::memcpy(global, source, bytes); });
}

}  // namespace attentile::cuda
