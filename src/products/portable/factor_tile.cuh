// One step's worth of a factor in shared memory, in the order that it has in global memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/tile/operand_tile.cuh"
#include "products/gpu/result_writer.cuh"
#include "products/schedule.hpp"

namespace attentile::cuda::products_kernels {

inline constexpr int kThreads = 128;

// A factor from a tile's first element on. What lies outside these bounds is zero, and is not read.
template <typename Element>
struct Patch {
  const Element* data;
  int64_t row_stride;
  int64_t column_stride;
  int rows;
  int columns;
  int lowest = -kUnbounded;  // of column - row
  int highest = kUnbounded;

  ATTENTILE_DEVICE Patch transposed() const {
    return {data, column_stride, row_stride, columns, rows, -highest, -lowest};
  }

  ATTENTILE_DEVICE int end_of(int row) const {
    return row < rows ? min(columns, row + highest + 1) : 0;
  }
};

// kOuter rows or columns of the result, by the terms of a step. If kTransposed, the tile's rows are
// the terms. Either way it is made of swizzled panels, as an OperandTile is.
template <typename Element, int kOuter, bool kTransposed>
class alignas(kPanelRowBytes) FactorTile {
 public:
  static constexpr int kTerms = products::terms_in_step(sizeof(Element));

  // Starts the copy. The patch's columns are the terms.
  ATTENTILE_DEVICE void load(const Patch<Element>& given, bool vectors) {
    const Patch<Element> patch = kTransposed ? given.transposed() : given;
    const Share own;
    if (!vectors || patch.lowest > 1 - kRows) {
      load_elements(patch, own);
    } else if (patch.rows >= kRows && patch.end_of(0) >= kPanels * kTerms) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) copy_vector(address(own.offset(i)), own.source(patch, i));
    } else {
#pragma unroll 2
      for (int i = 0; i < kVectors; ++i) {
        const int count = clamped(patch.end_of(own.row(i)) - own.column(i), 0, kWidth);
        copy_prefix(address(own.offset(i)), own.source(patch, i),
                    count * static_cast<int>(sizeof(Element)));
      }
    }
  }

  // Maps the vectors that this thread copied, so no barrier is needed first. Terms from `terms` on
  // stay zero.
  ATTENTILE_DEVICE void apply(FeatureMap map, int terms) {
    if (map == FeatureMap::relu) {
      transform([](float x, int) { return max_or_nan(x, 0); });
    } else if (map == FeatureMap::elu_plus_one) {
      transform([&](float x, int term) { return term < terms ? elu_plus_one(x) : 0; });
    }
  }

  // A warp's operand for the `block`-th 16 of the outer axis from `first` on, and the `slice`-th 32
  // bytes of terms. Of a right operand, each pair of words serves 8 columns.
  template <bool kLeft>
  ATTENTILE_DEVICE void load_fragment(uint32_t* words, int first, int block, int slice) const {
    if constexpr (kWordWise) {
      const int term = lane_index() % 4;
      const int group = lane_index() / 4;
      const int start = (first / kTerms * kRows + term) * kPanelRowBytes + (group * 4 ^ term * 32);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int outer = block * 16 + (kLeft ? i % 2 : i / 2) * 8;
        const int row = outer / kTerms * kRows + slice * 8 + (kLeft ? i / 2 : i % 2) * 4;
        words[i] = *reinterpret_cast<const uint32_t*>(bytes_ + (start ^ outer % kTerms * 4) +
                                                      row * kPanelRowBytes);
      }
    } else {
      // ldmatrix moves words as they are, so rows of float32 pass for rows of twice as many halves.
      const OperandView<Element, kRows, 0, kTransposed> view{
          shared_address(bytes_), kTransposed ? 0 : first, kTransposed ? first : 0};
      kLeft ? view.load_left(words, 0, block, slice) : view.load_right(words, 0, block, slice);
    }
  }

  ATTENTILE_DEVICE unsigned char* bytes() { return bytes_; }

 private:
  static constexpr int kWidth = Vector<Element>::kWidth;
  static constexpr int kRows = kTransposed ? kTerms : kOuter;
  static constexpr int kPanels = kOuter / kRows;
  static constexpr int kRowsAtOnce = kThreads / 8;
  static constexpr int kVectors = kOuter / kRowsAtOnce;  // of a thread
  // ldmatrix cannot transpose float32. Plain loads read four rows of two vectors at once, for which
  // the swizzle moves pairs of vectors.
  static constexpr bool kWordWise = kTransposed && std::is_same_v<Element, float>;

  // Where this thread's i-th vector lies.
  struct Share {
    unsigned thread = fresh_thread_index();

    ATTENTILE_DEVICE int row(unsigned i) const { return thread / 8 + i * kRowsAtOnce % kRows; }
    ATTENTILE_DEVICE int column(unsigned i) const {
      return thread % 8 * kWidth + i * kRowsAtOnce / kRows * kTerms;
    }

    ATTENTILE_DEVICE int offset(int i) const {
      const int swizzle = kWordWise ? row(0) % 4 * 2 : row(0) % 8;
      return (row(0) + i * kRowsAtOnce) * kPanelRowBytes + (thread % 8 ^ swizzle) * 16;
    }

    ATTENTILE_DEVICE const Element* source(const Patch<Element>& patch, unsigned i) const {
      const Element* const first = patch.data + row(0) * patch.row_stride + column(0);
      return first + i * kRowsAtOnce % kRows * patch.row_stride + i * kRowsAtOnce / kRows * kTerms;
    }
  };

  ATTENTILE_DEVICE uint32_t address(int offset) const { return shared_address(bytes_) + offset; }

  // For any strides, alignment and bounds.
  ATTENTILE_DEVICE void load_elements(const Patch<Element>& patch, Share own) {
#pragma unroll 2
    for (int i = 0; i < kVectors; ++i) {
      const int begin = own.row(i) + patch.lowest - own.column(i);
      const int end = patch.end_of(own.row(i)) - own.column(i);
      const Element* source =
          patch.data + own.row(i) * patch.row_stride + own.column(i) * patch.column_stride;
      uint32_t words[4] = {};
#pragma unroll
      for (int at = 0; at < kWidth; ++at, source += patch.column_stride) {
        const bool present = at >= begin && at < end;
        if constexpr (std::is_same_v<Element, float>) {
          copy_word(address(own.offset(i)) + at * 4, source, present);
        } else {
          const uint32_t half = present ? *reinterpret_cast<const uint16_t*>(source) : 0;
          words[at / 2] |= half << at % 2 * 16;
        }
      }
      if constexpr (!std::is_same_v<Element, float>) {
        *reinterpret_cast<uint4*>(bytes_ + own.offset(i)) = {words[0], words[1], words[2],
                                                             words[3]};
      }
    }
  }

  // Replaces each of this thread's elements by map(element, its term).
  template <typename Map>
  ATTENTILE_DEVICE void transform(Map map) {
    const Share own;
#pragma unroll 1
    for (int i = 0; i < kVectors; ++i) {
      void* const place = bytes_ + own.offset(i);
      const uint4 vector = *static_cast<const uint4*>(place);
      float values[kWidth];
      unpack_vector<Element>(vector, values);
#pragma unroll
      for (int at = 0; at < kWidth; ++at) {
        values[at] = map(values[at], kTransposed ? own.row(i) : own.column(i) + at);
      }
      store_vectors(static_cast<Element*>(place), values);
    }
  }

  unsigned char bytes_[kOuter * kPanelRowBytes];
};

}  // namespace attentile::cuda::products_kernels
