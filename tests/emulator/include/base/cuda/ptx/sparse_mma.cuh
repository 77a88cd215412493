// Stands in for src/base/cuda/ptx/sparse_mma.cuh. A sparse product is two dense ones of the
// expanded A.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/cuda/ptx/matrix.cuh"
#include "base/cuda/ptx/mma.cuh"
#include "base/cuda/ptx/wgmma.cuh"
#include "emulator/dropped_element.hpp"
#include "emulator/machine.hpp"

namespace attentile::cuda {

struct EmulatedSparseOperand {
  const uint32_t* a;
  uint32_t metadata;
  int selector;
  uint32_t dense[2][4];  // for each 16 columns

  static void expand(void* const* operands) {
    const auto of = [&](int lane) -> EmulatedSparseOperand& {
      if (operands[lane] == nullptr) emulator::fault("a sparse product lacks some lanes");
      return *static_cast<EmulatedSparseOperand*>(operands[lane]);
    };
    for (int row = 0; row < 16; ++row) {
      const int quad = row % 8 * 4;
      for (int group = 0; group < 8; ++group) {
        const uint32_t word = of(quad + 2 * of(0).selector + group / 4).metadata;
        const uint32_t pair = word >> (row / 8 * 16 + group % 4 * 4);
        if ((pair & 3) >= (pair >> 2 & 3)) emulator::fault("sparse metadata does not ascend");
        for (int i = 0; i < 2; ++i) {
          const uint32_t value = of(quad + group % 4).a[group / 4 * 2 + row / 8] >> i * 16 & 0xffff;
          const int column = group * 4 + (pair >> i * 2 & 3);
          of(quad + column % 8 / 2).dense[column / 16][column % 16 / 8 * 2 + row / 8] ^=
              (value ^ emulator::kDroppedElement) << column % 2 * 16;
        }
      }
    }
  }

  EmulatedSparseOperand(const uint32_t* words, uint32_t bits, int from)
      : a(words), metadata(bits), selector(from) {
    for (auto& half : dense) std::ranges::fill(half, emulator::kDroppedElement * 0x10001);
    emulator::run_in_warp(kWholeWarp, expand, this);
  }
};

template <typename Element, int kSelector>
void sparse_multiply_add(float* d, const uint32_t* a, const uint32_t* b, uint32_t metadata) {
  const EmulatedSparseOperand left(a, metadata, kSelector);
  for (int half = 0; half < 2; ++half) multiply_add<Element>(d, left.dense[half], b + 2 * half);
}

// A is read at once, and B when the product is waited for.
template <typename Element, int N, bool kTransposeB, int kSelector>
void start_sparse_wgmma(float* d, uint32_t a, uint32_t b, uint32_t metadata) {
  constexpr uint32_t kSixteenTerms = kTransposeB ? 16 * 128 / 16 : 2;
  const uint32_t row = threadIdx.x % kGroupThreads / kWarpThreads * 16 + lane_index() % 16;
  const uint32_t address = (a & 0x3fff) * 16 + row * 128 + lane_index() / 16 * 16;
  uint32_t values[4];
  load_matrices(values, address ^ (address >> 3 & 0x70));
  const EmulatedSparseOperand left(values, metadata, kSelector);
  for (int half = 0; half < 2; ++half) {
    Wgmma<N>::template from_registers<Element, kTransposeB>(d, left.dense[half],
                                                            b + half * kSixteenTerms, true);
  }
}

}  // namespace attentile::cuda
