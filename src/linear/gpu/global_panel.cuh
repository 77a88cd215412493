// Panels of 64 x 64 on their way between global memory and a warpgroup.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/async_copy.cuh"
#include "base/cuda/ptx/cache.cuh"
#include "base/cuda/tile/feature_maps.cuh"
#include "base/cuda/tile/float_vectors.cuh"
#include "linear/gpu/pieces.cuh"
#include "linear/sweep.hpp"

namespace attentile::cuda::linear_kernels {

// A block of one head's matrix, whose rows are whole, aligned vectors. It is short enough for the
// arithmetic of its bounds to be in 32 bits.
template <typename Element>
struct GlobalSlice {
  const Element* data;
  int64_t stride;
  int rows;
  int columns;  // from the slice's first to the matrix's last

  ATTENTILE_DEVICE GlobalSlice(const HeadView& view, const HeadId& head_id, int64_t first_row,
                               int64_t end_row, int first_column, int64_t end_column)
      : data(view.find<const Element>(head_id) + first_row * view.layout.row + first_column),
        stride(view.layout.row),
        rows(static_cast<int>(larger<int64_t>(end_row - first_row, 0))),
        columns(static_cast<int>(end_column) - first_column) {}

  // Has a warpgroup bring the 64 rows from `first` on into the L2 cache.
  template <int kPanels>
  ATTENTILE_DEVICE void prefetch(int first) const {
    constexpr int kLineColumns = 128 / sizeof(Element);
    // Worked out anew each time, since the loops that call this have no registers to spare.
    const int thread = unhoisted(group_thread());
    const int row = first + thread / 2;
    const int column = thread % 2 * kLineColumns;
    const Element* const start = data + row * stride + column;
#pragma unroll
    for (int skip = 0; skip < kPanels * kSide; skip += 2 * kLineColumns) {
      prefetch_line(start + skip, row < rows && column + skip < min(columns, kPanels * kSide));
    }
  }
};

// A panel as it is stored, in a warpgroup's registers. A thread has one vector of every few rows.
template <typename Element>
struct RawPanel {
  static constexpr int kWidth = Vector<Element>::kWidth;
  static constexpr int kRowThreads = kSide / kWidth;
  static constexpr int kPassRows = kGroupThreads / kRowThreads;
  static constexpr int kPasses = kSide / kPassRows;

  uint4 vectors[kPasses];

  static ATTENTILE_DEVICE int row(int pass) {
    return group_thread() / kRowThreads + pass * kPassRows;
  }
  static ATTENTILE_DEVICE int column() { return group_thread() % kRowThreads * kWidth; }

  // What lies outside the slice is zero, and is not read.
  ATTENTILE_DEVICE void load(const GlobalSlice<Element>& slice, int first_row, int panel) {
    for_each_source(slice, first_row, panel, [&](int pass, const Element* source, bool present) {
      vectors[pass] = stream_vector(source, present);
    });
  }

  // The same for bfloat16, straight to where store() would put it.
  static ATTENTILE_DEVICE void start_copy(SplitPanel<1>& target, const GlobalSlice<Element>& slice,
                                          int first_row, int panel) {
    for_each_source(slice, first_row, panel, [&](int pass, const Element* source, bool present) {
      copy_vector(shared_address(place(target, 0, pass)), source, present);
    });
  }

  // Reads back what this thread has copied.
  ATTENTILE_DEVICE void load(SplitPanel<1>& copied) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      vectors[pass] = *static_cast<const uint4*>(place(copied, 0, pass));
    }
  }

  // Applies the map to the first `rows` and `columns`, and splits the result. Only the general
  // form knows elu + 1.
  template <bool kGeneral = true, int kPieces>
  ATTENTILE_DEVICE void store(SplitPanel<kPieces>& panel, FeatureMap map, int rows,
                              int columns) const {
    if (kGeneral && map == FeatureMap::elu_plus_one) {
      with_infinities_outside(rows, columns).store_mapped(panel, [](float x) {
        return elu_plus_one(x);
      });
    } else if constexpr (std::is_same_v<Element, BFloat16>) {
      // Nothing lies below -inf, so one instruction serves both maps.
      const uint32_t floor = word_of<BFloat16>(map == FeatureMap::relu ? 0 : -kInfinity);
      const auto raised = [&](uint32_t word) { return raised_to<BFloat16>(word, floor); };
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint4& vector = vectors[pass];
        *static_cast<uint4*>(place(panel, 0, pass)) = {raised(vector.x), raised(vector.y),
                                                       raised(vector.z), raised(vector.w)};
      }
    } else {
      const float floor = map == FeatureMap::relu ? 0 : -kInfinity;
      store_mapped(panel, [&](float x) { return max_or_nan(x, floor); });
    }
  }

 private:
  // Turns the zeros outside the slice into -inf, which elu + 1 turns back.
  ATTENTILE_DEVICE RawPanel with_infinities_outside(int rows, int columns) const {
    constexpr uint32_t kHalf = std::is_same_v<Element, Float16> ? 0xfc00 : 0xff80;
    constexpr uint32_t kHigh = kHalf << 16;
    constexpr uint32_t kWhole = kWidth == 8 ? kHigh | kHalf : kHigh;
    const auto fill = [&](int word) {
      const int count = columns - column() - word * kWidth / 4;
      return count <= 0 ? kWhole : kWidth == 8 && count == 1 ? kHigh : 0;
    };
    RawPanel filled;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t all = row(pass) < rows ? 0 : kWhole;
      const uint4& vector = vectors[pass];
      filled.vectors[pass] = {vector.x | fill(0) | all, vector.y | fill(1) | all,
                              vector.z | fill(2) | all, vector.w | fill(3) | all};
    }
    return filled;
  }

  template <typename Visit>
  static ATTENTILE_DEVICE void for_each_source(const GlobalSlice<Element>& slice, int first_row,
                                               int panel, Visit visit) {
    const int first = first_row + row(0);
    const int rows = panel * kSide + column() < slice.columns ? slice.rows - first : 0;
    const Element* source = slice.data + first * slice.stride + column();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, source += kPassRows * slice.stride) {
      visit(pass, source + panel * kSide, pass * kPassRows < rows);
    }
  }

  template <int kPieces>
  static ATTENTILE_DEVICE void* place(SplitPanel<kPieces>& panel, int piece, int pass) {
    return panel.pieces[piece].panels[0] + swizzled_offset(kSide, row(0), column() / 8) +
           column() % 8 * 2 + pass * kPassRows * kPanelRowBytes;
  }

  template <int kPieces, typename Map>
  ATTENTILE_DEVICE void store_mapped(SplitPanel<kPieces>& panel, Map map) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float values[kWidth];
      unpack_vector<Element>(vectors[pass], values);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = map(values[i]);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const auto pair = [&](int i) { return take_piece(values[i], values[i + 1]); };
        if constexpr (kWidth == 8) {
          *static_cast<uint4*>(place(panel, piece, pass)) = {pair(0), pair(2), pair(4), pair(6)};
        } else {
          *static_cast<uint2*>(place(panel, piece, pass)) = {pair(0), pair(2)};
        }
      }
    }
  }
};

}  // namespace attentile::cuda::linear_kernels
