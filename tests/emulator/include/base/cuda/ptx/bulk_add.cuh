// Stands in for src/base/cuda/ptx/bulk_add.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda {

inline void add_bytes(void* global, const void* shared, uint32_t bytes) {
  emulator::start_bulk_add(global, shared_address(shared), bytes);
}

}  // namespace attentile::cuda
