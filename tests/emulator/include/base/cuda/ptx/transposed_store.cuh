// Stands in for src/base/cuda/ptx/transposed_store.cuh.
#pragma once

#include <cstdint>

#include "emulator/tensor_cores.hpp"

namespace attentile::cuda {

inline void store_transposed_matrices(uint32_t row_address, const uint32_t* words) {
  emulator::move_matrices(emulator::Transfer::store_transposed, 4, const_cast<uint32_t*>(words),
                          row_address);
}

}  // namespace attentile::cuda
