// Matrices of 64 rows spread over a warpgroup's registers. A warp holds 16 rows; a thread holds
// two of them, eight apart, and in each two neighbouring columns out of every eight.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/cuda/ptx/matrix.cuh"
#include "base/cuda/ptx/wgmma.cuh"
#include "base/cuda/tile/shared_tile.cuh"

namespace attentile::cuda {

inline constexpr int kThreadRows = 2;

// This thread's r-th row, of the warpgroup's 64.
ATTENTILE_DEVICE int thread_row(int r) {
  const unsigned thread = fresh_thread_index();
  return thread % kGroupThreads / kWarpThreads * 16 + thread % kWarpThreads / 4 + r * 8;
}

ATTENTILE_DEVICE int thread_first_column() { return lane_index() % 4 * 2; }

// This thread's entry of an array that has one for each column. Neighbours share one load.
template <typename T>
ATTENTILE_DEVICE T column_entry(const T* entries, int column) {
  struct alignas(8) Pair {
    T items[2];
  };
  const Pair pair = reinterpret_cast<const Pair*>(entries + thread_first_column())[column / 2];
  return pair.items[column % 2];
}

// Over the four threads that share a row.
ATTENTILE_DEVICE float row_maximum(float value) {
  value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

ATTENTILE_DEVICE float row_total(float value) {
  value += __shfl_xor_sync(kWholeWarp, value, 1);
  return value + __shfl_xor_sync(kWholeWarp, value, 2);
}

template <int kColumns>
struct Accumulator {
  static constexpr int kValues = kColumns / 2;
  float values[kValues];

  // Calls visit(value, r, column), where the column counts from thread_first_column().
  template <typename Visit>
  ATTENTILE_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) visit(values[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  ATTENTILE_DEVICE float& at(int r, int column) {
    return values[column / 8 * 4 + r * 2 + column % 2];
  }
  ATTENTILE_DEVICE float at(int r, int column) const {
    return values[column / 8 * 4 + r * 2 + column % 2];
  }

  ATTENTILE_DEVICE void clear() {
    for_each([](float& value, int, int) { value = 0; });
  }

  ATTENTILE_DEVICE void pin_all() {
    for_each([](float& value, int, int) { pin(value); });
  }

  // Waits for the product that writes here, given how many were started after it.
  template <int kStartedLater = 0>
  ATTENTILE_DEVICE void finish() {
    wgmma_wait<kStartedLater>();
    pin_all();
  }
};

// The same layout in 16 bits, which is how the tensor cores take their left operand.
template <typename Element, int kColumns>
struct Fragments {
  static constexpr int kSteps = kColumns / 16;
  uint32_t words[kColumns / 4];

  ATTENTILE_DEVICE void round_from(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      words[i] = pack_pair<Element>(source.values[2 * i], source.values[2 * i + 1]);
    }
  }

  template <int kRows>
  ATTENTILE_DEVICE void store(SharedTile<kRows, kColumns>& tile, int first_row) const {
    const unsigned thread = threadIdx.x % kGroupThreads;
    const int row = thread / kWarpThreads * 16 + thread % 16;
    const int first = swizzled_offset(kRows, row, thread % kWarpThreads / 16);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int offset =
          (first ^ (step % 4 * 32)) + (step / 4 * kRows + first_row) * kPanelRowBytes;
      store_matrices(tile.address() + offset, words + 4 * step);
    }
  }

  ATTENTILE_DEVICE void pin_all() {
#pragma unroll
    for (uint32_t& word : words) pin(word);
  }
};

enum class Into { overwrite, add };

// Starts result = a x b, or result += a x b. It runs until result.finish(). Fragments must be
// computed anew for each product: ptxas 13.0 overwrites ones that a loop only reads.
template <typename Element, int kColumns, typename A, typename B>
ATTENTILE_DEVICE void start_product(Accumulator<kColumns>& result, Into into, A&& a, B b) {
  using Left = std::remove_cvref_t<A>;
  constexpr bool kInRegisters = std::is_same_v<Left, Fragments<Element, B::kSteps * 16>>;
  static_assert(Left::kSteps == B::kSteps);
  if (into == Into::add) result.pin_all();
  if constexpr (kInRegisters) a.pin_all();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < B::kSteps; ++step) {
    const bool accumulate = into == Into::add || step > 0;
    if constexpr (kInRegisters) {
      Wgmma<kColumns>::template from_registers<Element, B::kTransposed>(
          result.values, a.words + 4 * step, b.descriptor(step), accumulate);
    } else {
      Wgmma<kColumns>::template from_shared<Element, Left::kTransposed, B::kTransposed>(
          result.values, a.descriptor(step), b.descriptor(step), accumulate);
    }
  }
  wgmma_commit();
}

}  // namespace attentile::cuda
