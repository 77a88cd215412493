// Moves panels between global memory, shared memory and a warpgroup's registers.
#pragma once

#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/tile/register_tile.cuh"
#include "delta/hopper/backward/round.hpp"

namespace attentile::cuda::delta_kernels::backward {

using Panel = SharedTile<kChunkTokens, kPanelColumns>;
using KeyTile = SharedTile<kChunkTokens, kMostKeyPanels * kPanelColumns>;

// In the last two kernels, so many warps of the first warpgroup load, and the others store.
inline constexpr int kLoaderWarps = 2;
inline constexpr int kLoaderThreads = kLoaderWarps * kWarpThreads;

// The operands of SharedTile's functions of the same names, for a tile at a computed address.
template <int kPanels = 1>
using OverColumns = SharedOperand<kChunkTokens, kPanels * kPanelColumns, false>;
using OverRows = SharedOperand<kChunkTokens, kChunkTokens, true>;

// Read anew each time, or all addresses that follow from it would be kept in registers.
ATTENTILE_DEVICE unsigned group_thread() { return fresh_thread_index() % kGroupThreads; }
ATTENTILE_DEVICE int group_warp() { return group_thread() / kWarpThreads; }

// For the first kThreads threads of a warpgroup: copies one or two panels from `first_panel` on.
// Unlike the copy engine it puts zeros in place of the rows past the count, which may belong to
// another sequence.
template <typename Element, int kThreads = kGroupThreads>
ATTENTILE_DEVICE void start_panel_copies(uint32_t target, const Rows& tensor, int columns,
                                         const RowSpan& rows, int first_panel, int panels) {
  constexpr int kStep = kThreads / 8;
  const unsigned thread = group_thread();
  const int row = thread / 8;
  const int column = first_panel * kPanelColumns + thread % 8 * 8;
  const int counts[] = {column < columns ? rows.count - row : 0,
                        column + kPanelColumns < columns ? rows.count - row : 0};
  const Element* source = tensor.row<Element>(rows.item, rows.head, rows.first + row) + column;
  target += swizzled_offset(kChunkTokens, row, thread % 8);
#pragma unroll
  for (int step = 0; step < kChunkTokens; step += kStep, source += kStep * tensor.strides.row) {
    copy_vector(target + step * kPanelRowBytes, source, step < counts[0]);
    if (panels < 2) continue;
    copy_vector(target + step * kPanelRowBytes + kPanelBytes, source + kPanelColumns,
                step < counts[1]);
  }
}

// What a lane gives ldmatrix or stmatrix for the warp's rows and the step-th 16 columns.
class BlockAddresses {
 public:
  ATTENTILE_DEVICE explicit BlockAddresses(uint32_t tile) {
    const unsigned thread = group_thread();
    first_ = tile + swizzled_offset(kChunkTokens, thread / 32 * 16 + thread % 16, thread / 16 % 2);
  }

  ATTENTILE_DEVICE uint32_t operator[](int step) const {
    return (first_ ^ step % 4 * 32) + step / 4 * kPanelBytes;
  }

 private:
  uint32_t first_;
};

// The same for their transposing forms: the warp's columns of a panel, and the step-th 16 rows.
class TransposedAddresses {
 public:
  ATTENTILE_DEVICE explicit TransposedAddresses(uint32_t panel) {
    const unsigned thread = group_thread();
    first_ = panel + swizzled_offset(kChunkTokens, thread / 16 % 2 * 8 + thread % 8,
                                     thread / 32 * 2 + thread / 8 % 2);
  }

  ATTENTILE_DEVICE uint32_t operator[](int step) const {
    return first_ + step * 16 * kPanelRowBytes;
  }

 private:
  uint32_t first_;
};

template <typename Element, int kColumns>
ATTENTILE_DEVICE void store_tile(uint32_t tile, const Fragments<Element, kColumns>& fragments) {
  const BlockAddresses blocks(tile);
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    store_matrices(blocks[step], fragments.words + 4 * step);
  }
}

template <typename Element>
ATTENTILE_DEVICE void store_transposed(uint32_t panel, const Fragments<Element, 64>& fragments) {
  const TransposedAddresses blocks(panel);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    store_transposed_matrices(blocks[step], fragments.words + 4 * step);
  }
}

template <typename Element>
ATTENTILE_DEVICE Accumulator<64> load_transposed(uint32_t panel) {
  const TransposedAddresses blocks(panel);
  Accumulator<64> result;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    uint32_t words[4];
    load_transposed_matrices(words, blocks[step]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_pair<Element>(words[i]);
      result.values[8 * step + 2 * i] = pair.x;
      result.values[8 * step + 2 * i + 1] = pair.y;
    }
  }
  return result;
}

// Piece 0 is the rounded matrix, and piece 1 what that rounding lost.
template <typename Element, int kColumns>
ATTENTILE_DEVICE Fragments<Element, kColumns> piece_of(const Accumulator<kColumns>& source,
                                                       int piece) {
  Fragments<Element, kColumns> result;
  result.round_from(source);
  if (piece == 0) return result;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    const float2 kept = unpack_pair<Element>(result.words[i]);
    result.words[i] =
        pack_pair<Element>(source.values[2 * i] - kept.x, source.values[2 * i + 1] - kept.y);
  }
  return result;
}

template <int kColumns>
ATTENTILE_DEVICE void scale_columns(Accumulator<kColumns>& matrix, const float* factors) {
  matrix.for_each([&](float& value, int, int column) { value *= column_entry(factors, column); });
}

// Eight neighbouring numbers of a row.
template <typename Element>
struct RowVector {
  float values[8];

  RowVector() = default;
  // The n-th of a row of a tile.
  ATTENTILE_DEVICE RowVector(const void* tile, int row, int n) {
    const uint4 vector = *reinterpret_cast<const uint4*>(static_cast<const std::byte*>(tile) +
                                                         swizzled_offset(kChunkTokens, row, n));
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_pair<Element>(words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }

  ATTENTILE_DEVICE float dot(const RowVector& other, float sum) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(values[i], other.values[i], sum);
    return sum;
  }

  // Returns whether all that it wrote is finite.
  ATTENTILE_DEVICE bool store(Element* target, bool wanted = true) const {
    uint32_t words[4];
    uint32_t marks = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = pack_pair<Element>(values[2 * i], values[2 * i + 1]);
      marks = add_times_zero<Element>(marks, words[i]);
    }
    if (wanted) *reinterpret_cast<uint4*>(target) = {words[0], words[1], words[2], words[3]};
    return !wanted || marks == 0;
  }
};

// A head's decay between pairs of tokens, for this thread's rows. It is meaningless above the
// diagonal, and may be infinite there.
class PairDecays {
 public:
  ATTENTILE_DEVICE explicit PairDecays(const ChunkNumbers& numbers)
      : numbers_(numbers),
        high_{numbers.sum_high[thread_row(0)], numbers.sum_high[thread_row(1)]},
        low_{numbers.sum_low[thread_row(0)], numbers.sum_low[thread_row(1)]} {}

  ATTENTILE_DEVICE float at(int r, int column) const {
    return fast_exp2((high_[r] - column_entry(numbers_.sum_high, column)) +
                     (low_[r] - column_entry(numbers_.sum_low, column)));
  }

 private:
  const ChunkNumbers& numbers_;
  float high_[kThreadRows];
  float low_[kThreadRows];
};

// Where the diagonal crosses this thread's rows, in the columns that for_each counts.
struct Diagonal {
  int first = thread_row(0) - thread_first_column();

  ATTENTILE_DEVICE int column(int r) const { return first + 8 * r; }
};

}  // namespace attentile::cuda::delta_kernels::backward
