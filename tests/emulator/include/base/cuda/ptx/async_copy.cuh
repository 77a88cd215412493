// Stands in for src/base/cuda/ptx/async_copy.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "emulator/copy_engine.hpp"

namespace attentile::cuda {

inline void copy_vector(uint32_t target, const void* source, bool present = true) {
  emulator::start_thread_copy(target, source, 16, present ? 16 : 0);
}

inline void copy_word(uint32_t target, const void* source, bool present = true) {
  emulator::start_thread_copy(target, source, 4, present ? 4 : 0);
}

inline void commit_copies() { emulator::close_group(emulator::Queue::copies); }

template <int kStillRunning = 0>
void wait_for_copies() {
  emulator::finish_groups(emulator::Queue::copies, kStillRunning);
}

inline void wait_for_all_copies() {
  commit_copies();
  wait_for_copies();
}

}  // namespace attentile::cuda
