// Stands in for src/base/cuda/ptx/guarded_store.cuh.
#pragma once

#include <cstdint>

namespace attentile::cuda {

inline void store_word(uint32_t* global, uint32_t word, bool present) {
  if (present) *global = word;
}

}  // namespace attentile::cuda
