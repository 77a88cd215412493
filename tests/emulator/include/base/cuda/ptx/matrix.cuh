// Stands in for src/base/cuda/ptx/matrix.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "emulator/tensor_cores.hpp"

namespace attentile::cuda {

inline void load_matrices(uint32_t* words, uint32_t row_address) {
  emulator::move_matrices(emulator::Transfer::load, 4, words, row_address);
}

inline void load_transposed_matrices(uint32_t* words, uint32_t row_address) {
  emulator::move_matrices(emulator::Transfer::load_transposed, 4, words, row_address);
}

inline void store_matrices(uint32_t row_address, const uint32_t* words) {
  emulator::move_matrices(emulator::Transfer::store, 4, const_cast<uint32_t*>(words), row_address);
}

inline void store_transposed_matrices(uint32_t row_address, const uint32_t* words) {
  emulator::move_matrices(emulator::Transfer::store_transposed, 4, const_cast<uint32_t*>(words),
                          row_address);
}

}  // namespace attentile::cuda
