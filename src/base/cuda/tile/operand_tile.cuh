// A matrix in shared memory that all of a block's threads fill and that mma.sync reads.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/ptx/matrix.cuh"
#include "base/cuda/tile/shared_tile.cuh"
#include "base/cuda/tile/split_float.cuh"
#include "base/key_range.hpp"
#include "base/strided.hpp"
#include "base/swizzle.hpp"

namespace attentile::cuda {

// One head's rows in global memory. A split row holds its high halves and then its low ones.
struct OperandRows {
  const uint16_t* data;
  int64_t stride;
  int columns;
  const float* magnitudes;  // of split rows
};

struct OperandTensor {
  const uint16_t* data = nullptr;
  RowStrides strides;
  int columns = 0;
  const float* magnitudes = nullptr;
  RowStrides magnitude_strides;

  ATTENTILE_DEVICE OperandRows rows(int item, int head) const {
    return {data + strides.offset(item, head, 0), strides.row, columns,
            magnitudes + magnitude_strides.offset(item, head, 0)};
  }
};

// Rows from `first` on, of which those outside `wanted` are not read and count as zeros.
struct TileRows {
  OperandRows source;
  int first;
  Range<int> wanted;
};

// The part of a tile that a product reads, from some row and column on. The product runs over the
// tile's rows if kOverRows, and else over its columns.
template <typename Element, int kTileRows, int kPartBytes, bool kOverRows>
struct OperandView {
  uint32_t address;
  int row;
  int column;  // a multiple of 64, or of the power of two that the view is wide

  // 16 x 16 elements: the `block`-th 16 of the result's rows, and the `step`-th 16 of the sum.
  ATTENTILE_DEVICE void load_left(uint32_t* words, int part, int block, int step) const {
    load<!kOverRows>(words, part, block, step);
  }

  // Likewise for 16 of the result's columns.
  ATTENTILE_DEVICE void load_right(uint32_t* words, int part, int block, int step) const {
    load<kOverRows>(words, part, block, step);
  }

  // For wgmma, whose view starts at the 64 rows that hold `row`, and at the given panel.
  ATTENTILE_DEVICE uint32_t descriptor(int part, int step, int panel) const {
    const SharedOperand<kTileRows, 0, kOverRows> first{address + (row & -64) * kPanelRowBytes};
    return first.descriptor(step) + (part * kPartBytes + panel * kTileRows * kPanelRowBytes) / 16;
  }

 private:
  template <bool kDownFirst>
  ATTENTILE_DEVICE void load(uint32_t* words, int part, int block, int step) const {
    const unsigned lane = lane_index();
    const unsigned lane_row = kDownFirst ? lane % 16 : lane % 8 + lane / 16 * 8;
    const unsigned vector =
        static_cast<unsigned>(column) / 8 + (kDownFirst ? lane / 16 : lane / 8 % 2);
    const uint32_t first =
        (vector / 8 * kTileRows + row + lane_row) * kPanelRowBytes + (vector % 8 ^ lane % 8) * 16;
    const int down = kOverRows ? step : block;
    const int across = kOverRows ? block : step;
    const uint32_t at = (first ^ across % 4 * 32) + address + part * kPartBytes +
                        (across / 4 * kTileRows + down * 16) * kPanelRowBytes;
    if constexpr (kOverRows) {
      load_transposed_matrices(words, at);
    } else {
      load_matrices(words, at);
    }
  }
};

template <typename Element, int kRows, int kColumns>
struct alignas(kPanelRowBytes) OperandTile {
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPartBytes = kPanels * kRows * kPanelRowBytes;
  static constexpr int kRowVectors = kPanelRowBytes / 16;
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);

  unsigned char parts[kPartsOf<Element>][kPartBytes];

  ATTENTILE_DEVICE uint32_t address() const { return shared_address(parts); }

  ATTENTILE_DEVICE OperandView<Element, kRows, kPartBytes, false> over_columns(int row = 0) const {
    return {address(), row, 0};
  }

  ATTENTILE_DEVICE OperandView<Element, kRows, kPartBytes, true> over_rows(int column = 0) const {
    return {address(), 0, column};
  }

  // Starts the copy. Columns past the last become zeros.
  template <int kThreads>
  ATTENTILE_DEVICE void load(const TileRows& rows, int first_column = 0) {
    const auto& [source, first_row, wanted] = rows;
    constexpr int kRowsAtOnce = kThreads / kRowVectors;
    static_assert(kRows % kRowsAtOnce == 0);
    const unsigned thread = fresh_thread_index();
    const int row = thread / kRowVectors;
    const int vector = thread % kRowVectors;
    const int column = first_column + vector * 8;
    const uint32_t target = address() + swizzled_offset(kRows, row, vector);
    const uint16_t* from = source.data + (first_row + row) * source.stride + column;
    const unsigned place = first_row + row - wanted.begin;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce, from += kRowsAtOnce * source.stride) {
      const bool row_wanted = place + down < static_cast<unsigned>(wanted.size());
#pragma unroll
      for (int part = 0; part < kPartsOf<Element>; ++part) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          copy_vector(target + part * kPartBytes + (panel * kRows + down) * kPanelRowBytes,
                      from + part * source.columns + panel * kPanelColumns,
                      row_wanted & (column + panel * kPanelColumns < source.columns));
        }
      }
    }
  }

  // Zeroes row i for every bit i of `rows`.
  ATTENTILE_DEVICE void zero_rows(uint64_t rows) {
    static_assert(kRows <= 64);
#pragma unroll 1
    for (unsigned vector = fresh_thread_index(); vector < sizeof(parts) / 16;
         vector += blockDim.x) {
      if ((rows >> vector / kRowVectors % kRows & 1) != 0) {
        reinterpret_cast<uint4*>(parts)[vector] = {};
      }
    }
  }
};

// The magnitudes of a tile's rows, if they are split.
template <typename Element, int kRows>
struct RowMagnitudes {
  ATTENTILE_DEVICE void load(const TileRows&) {}
  ATTENTILE_DEVICE void zero_rows(uint64_t) {}
  ATTENTILE_DEVICE const float* from(int) const { return nullptr; }
};

template <int kRows>
struct alignas(16) RowMagnitudes<float, kRows> {
  float values[kRows];

  // For a block of at least kRows threads.
  ATTENTILE_DEVICE void load(const TileRows& rows) {
    const unsigned thread = fresh_thread_index();
    const int row = rows.first + thread;
    if (thread < kRows) {
      copy_word(shared_address(values + thread), rows.source.magnitudes + row,
                rows.wanted.covers(row, 1));
    }
  }

  ATTENTILE_DEVICE void zero_rows(uint64_t rows) {
    if (threadIdx.x < kRows && (rows >> threadIdx.x & 1) != 0) values[threadIdx.x] = 0;
  }

  ATTENTILE_DEVICE const float* from(int row) const { return values + row; }
};

}  // namespace attentile::cuda
