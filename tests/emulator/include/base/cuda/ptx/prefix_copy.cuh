// Stands in for src/base/cuda/ptx/prefix_copy.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "emulator/copy_engine.hpp"

namespace attentile::cuda {

inline void copy_prefix(uint32_t target, const void* source, int bytes) {
  emulator::start_thread_copy(target, source, 16, bytes);
}

}  // namespace attentile::cuda
