// Stands in for src/base/cuda/ptx/async_copy.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "base/cuda/ptx/cache.cuh"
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

inline void copy_prefix(uint32_t target, const void* source, int bytes) {
  emulator::start_thread_copy(target, source, 16, bytes);
}

struct StreamingCopy {
  explicit StreamingCopy(bool /*evict_first*/) {}

  void operator()(uint32_t target, const void* source, bool present) const {
    copy_vector(target, source, present);
  }
};

// The copies end at once.
inline void arrive_after_copies(Barrier& barrier) {
  wait_for_all_copies();
  barrier.arrive();
}

}  // namespace attentile::cuda
