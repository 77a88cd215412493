// Stands in for src/base/cuda/ptx/transpose.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"
#include "emulator/warp_exchange.hpp"

namespace attentile::cuda {

inline uint32_t transposed_word(uint32_t word) {
  const auto words = emulator::exchange_in_warp(kWholeWarp, word);
  const int column = lane_index() / 4;
  const auto element = [&](int row) {
    return words.of<uint32_t>(row * 4 + column / 2) >> column % 2 * 16 & 0xffff;
  };
  const int row = lane_index() % 4 * 2;
  return element(row) | element(row + 1) << 16;
}

}  // namespace attentile::cuda
