// Writes a warp's sums to the result. They pass through shared memory eight rows at a time, so that
// each store covers whole lines of the cache.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/tile/feature_maps.cuh"
#include "base/cuda/tile/float_vectors.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/plain_sums.cuh"
#include "base/cuda/tile/warp_product.cuh"
#include "products/product.hpp"

namespace attentile::cuda::products_kernels {

using products::MatrixLayout;

// Further from the diagonal than any element of a tile.
inline constexpr int kUnbounded = 1024;

inline constexpr int kPassRows = 8;
template <typename Grid>
inline constexpr int kWarpStagingBytes = kPassRows* Grid::kColumns * sizeof(float);
template <typename Grid>
inline constexpr int kStagingBytes = kWarpStagingBytes<Grid>* Grid::kDown;

// The grid's warps are the block's first, and lie one below the other.
template <typename Element, typename Grid>
class ResultWriter {
 public:
  using Sums = MatrixOf<Grid>;

  // `staging` is the block's, and nothing else may use it until the next barrier.
  ATTENTILE_DEVICE ResultWriter(const products::Product& product, const products::ProductData& data,
                                const products::Operands<int64_t>& item, int tile_row,
                                int tile_column, unsigned char* staging,
                                int warp_staging_bytes = kWarpStagingBytes<Grid>)
      : product_(product), data_(data), item_(item), first_column_(tile_column) {
    const unsigned thread = fresh_thread_index();
    lane_ = thread % kWarpThreads;
    staging_ = staging + thread / kWarpThreads * warp_staging_bytes;
    first_row_ = tile_row + thread / kWarpThreads * Grid::kWarpRows;
    const auto corner = [&](std::byte* first, int64_t offset, const MatrixLayout& layout) {
      return reinterpret_cast<Element*>(first) + offset + first_row_ * layout.outer +
             tile_column * layout.inner;
    };
    result_ = corner(data.result, item.result, product.layouts.result);
    preimage_ = corner(data.preimage, item.preimage, product.layouts.preimage);
    rows_ = static_cast<int>(product.rows) - first_row_;
    columns_ = static_cast<int>(product.columns) - tile_column;
    const bool lower = product.triangle == products::Triangle::result_lower;
    diagonal_ = lower ? static_cast<int>(product.diagonal) + first_row_ - tile_column : kUnbounded;
  }

  ATTENTILE_DEVICE void write(Sums& sums) const {
    if (!product_.fills && computed_in(Grid::kWarpRows - 1) <= 0) return;
    const auto scale = [&](double by) {
      const auto factor = static_cast<float>(by);
      if (factor != 1) sums.for_each([&](float& value, int, int, int) { value *= factor; });
    };
    const bool doubtful = (sizeof(Element) == 4 || product_.cuts_terms()) && holds_nan(sums);
    scale(product_.second_scale);
    scale(product_.scale);
    if (!product_.layouts.result.vectors || product_.layouts.preimage.map != FeatureMap::none) {
      for_each_pass<float, 1>(sums, [&](int first_row) { write_elements(first_row); });
    } else if (rows_ >= Grid::kWarpRows && computed_in(0) >= Grid::kColumns) {
      for_each_pass<Element, kPasses>(sums, [&](int first_row) { write_vectors<true>(first_row); });
    } else {
      for_each_pass<Element, 1>(sums, [&](int first_row) { write_vectors<false>(first_row); });
    }
    if (doubtful) redo_nans();
  }

  static ATTENTILE_DEVICE bool holds_nan(Sums& sums) {
    bool found = false;
    sums.for_each([&](float& value, int, int, int) { found |= is_nan(value); });
    return __any_sync(kWholeWarp, found);
  }

 private:
  static constexpr int kWidth = Vector<Element>::kWidth;
  static constexpr int kPasses = Grid::kWarpRows / kPassRows;
  static constexpr int kRedoneRows = Grid::kColumns > 64 ? 8 : 16;  // as the registers allow

  ATTENTILE_DEVICE int computed_in(int row) const { return min(columns_, row + diagonal_ + 1); }
  ATTENTILE_DEVICE Element fill() const { return Element(static_cast<float>(product_.fill)); }

  // Swizzled so that neither the pairs that go in nor the vectors that come out share a bank.
  template <typename Staged>
  ATTENTILE_DEVICE Staged* staged(int row, int column) const {
    constexpr int kBytes = sizeof(Staged);
    const int swizzle = kBytes == 4 ? row % 4 * 32 : row * 16;
    return reinterpret_cast<Staged*>(staging_ + row * Grid::kColumns * kBytes +
                                     (column * kBytes ^ swizzle));
  }

  template <typename Staged>
  ATTENTILE_DEVICE void stage(const Accumulator<Grid::kColumns>& slab, int r) const {
#pragma unroll
    for (int column = 0; column < Grid::kColumns; column += 8) {
      void* const place = staged<Staged>(lane_ / 4, column + lane_ % 4 * 2);
      if constexpr (std::is_same_v<Staged, float>) {
        *static_cast<float2*>(place) = {slab.at(r, column), slab.at(r, column + 1)};
      } else {
        *static_cast<uint32_t*>(place) =
            pack_pair<Staged>(slab.at(r, column), slab.at(r, column + 1));
      }
    }
  }

  template <typename Staged, int kUnrolled, typename Write>
  ATTENTILE_DEVICE void for_each_pass(const Sums& sums, Write write_rows) const {
#pragma unroll kUnrolled
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kUnrolled == 1 && pass * kPassRows >= rows_) break;
        // Registers can only be indexed by constants.
#pragma unroll
      for (int each = 0; each < kPasses; ++each) {
        if (each == pass) stage<Staged>(sums.slabs[each / 2], each % 2);
      }
      __syncwarp();
      write_rows(pass * kPassRows);
      __syncwarp();
    }
  }

  template <bool kInterior>
  ATTENTILE_DEVICE void write_vectors(int first_row) const {
    constexpr int kRowVectors = Grid::kColumns / kWidth;
    const int column = lane_ % kRowVectors * kWidth;
#pragma unroll
    for (int down = 0; down < kPassRows; down += kWarpThreads / kRowVectors) {
      const int staged_row = down + lane_ / kRowVectors;
      const int row = first_row + staged_row;
      const Element* const source = staged<Element>(staged_row, column);
      Element* const target = result_ + row * product_.layouts.result.outer + column;
      const int computed = computed_in(row) - column;
      if (!kInterior && row >= rows_) continue;
      if (kInterior || computed >= kWidth) {
        *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(source);
      } else {
        write_part(target, source, computed, product_.fills ? columns_ - column : computed);
      }
    }
  }

  // Of a vector's first `written` elements, those after the first `computed` get the fill.
  ATTENTILE_DEVICE void write_part(Element* target, const Element* source, int computed,
                                   int written) const {
    if (computed <= 0 && written >= kWidth) {
      float fills[kWidth];
#pragma unroll
      for (float& each : fills) each = static_cast<float>(product_.fill);
      store_vectors(target, fills);
    } else if (written > 0) {
      const Vector<Element> values = *reinterpret_cast<const Vector<Element>*>(source);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i < written) target[i] = i < computed ? values.elements[i] : fill();
      }
    }
  }

  // For any strides and alignment, and for gradients that pass through a feature map.
  ATTENTILE_DEVICE void write_elements(int first_row) const {
#pragma unroll 4
    for (int i = 0; i < kPassRows * Grid::kColumns; i += kWarpThreads) {
      const int row = first_row + i / Grid::kColumns;
      const int column = i % Grid::kColumns + lane_;
      const bool computed = column < computed_in(row);
      if (row >= rows_ || !(computed || (product_.fills && column < columns_))) continue;
      float value = *staged<float>(i / Grid::kColumns, column);
      value = times_slope(value, row, column);
      result_at(row, column) = computed ? Element(value) : fill();
    }
  }

  ATTENTILE_DEVICE float times_slope(float value, int row, int column) const {
    const MatrixLayout& preimage = product_.layouts.preimage;
    if (preimage.map == FeatureMap::none) return value;
    return cuda::times_slope(preimage.map, value,
                             preimage_[row * preimage.outer + column * preimage.inner]);
  }

  ATTENTILE_DEVICE Element& result_at(int row, int column) const {
    return result_[row * product_.layouts.result.outer + column * product_.layouts.result.inner];
  }

  // `outer` is a row of the left factor or a column of the right one.
  static ATTENTILE_DEVICE float factor_at(const std::byte* data, int64_t offset,
                                          const MatrixLayout& layout, int outer, int term) {
    const auto* const elements = reinterpret_cast<const Element*>(data) + offset;
    return mapped(layout.map, elements[outer * layout.outer + term * layout.inner]);
  }
  ATTENTILE_DEVICE float left_at(int64_t summand, int row, int term) const {
    return factor_at(data_.left, item_.left + summand, product_.layouts.left, first_row_ + row,
                     term);
  }
  ATTENTILE_DEVICE float right_at(int64_t summand, int column, int term) const {
    return factor_at(data_.right, item_.right + summand, product_.layouts.right,
                     first_column_ + column, term);
  }

  ATTENTILE_DEVICE Range<int> terms_of(int row, int count) const {
    const Range<int64_t> terms = product_.terms_of(first_row_ + row, first_row_ + row + count);
    return {static_cast<int>(terms.begin), static_cast<int>(terms.end)};
  }

  // Reads back what the warp wrote, so that the usual path spends no registers on this one.
  ATTENTILE_DEVICE void redo_nans() const {
    // Every row that has any term has this one. Where it is NaN the result is right as it is, so
    // inputs that are full of NaN cost little.
    const bool upper = product_.triangle == products::Triangle::left_upper;
    const int common = upper ? static_cast<int>(product_.terms) - 1 : 0;
    const bool has_row = static_cast<int>(lane_) < min(rows_, Grid::kWarpRows);
    const bool has_terms = has_row && !terms_of(lane_, 1).empty();
    const uint32_t rows_with_terms = __ballot_sync(kWholeWarp, has_terms);
    const uint32_t open_rows =
        __ballot_sync(kWholeWarp, has_row && !(has_terms && is_nan(left_at(0, lane_, common))));
    if (open_rows == 0) return;
#pragma unroll 1
    for (int column = lane_; column < Grid::kColumns; column += kWarpThreads) {
      uint32_t rows = column < columns_ ? open_rows : 0;
      if (rows != 0 && is_nan(right_at(0, column, common))) rows &= ~rows_with_terms;
#pragma unroll 1
      for (int first = 0; first < Grid::kWarpRows; first += kRedoneRows) {
        redo_rows(first, rows >> first & ((1U << kRedoneRows) - 1), column);
      }
    }
  }

  // `rows` has a bit for each of those, from `first` on, that may be falsely NaN in the column.
  ATTENTILE_DEVICE void redo_rows(int first, uint32_t rows, int column) const {
    uint32_t wanted = 0;
#pragma unroll 1
    for (; rows != 0; rows &= rows - 1) {
      const int row = __ffs(static_cast<int>(rows)) - 1;
      if (column >= computed_in(first + row)) continue;
      if (is_nan(result_at(first + row, column))) wanted |= 1U << row;
    }
    using Scratch = typename PlainSums<kRedoneRows>::Scratch;
    static_assert(sizeof(Scratch) <= kWarpStagingBytes<Grid>);
    PlainSums<kRedoneRows> sums(wanted, *reinterpret_cast<Scratch*>(staging_));
#pragma unroll 1
    for (int64_t summand = 0; summand < product_.summands.count && sums.open(); ++summand) {
      const products::Operands<int64_t> offsets = product_.summands.offsets(summand);
      sums.add(
          terms_of(first, kRedoneRows),
          [&](int row, int term) {
            const bool visible = first + row < rows_ && terms_of(first + row, 1).covers(term, 1);
            return visible ? present(left_at(offsets.left, first + row, term)) : kAbsent;
          },
          [&](int term) { return present(right_at(offsets.right, column, term)); });
    }
    sums.finish([&](int row, float sum) {
      const float scaled =
          sum * static_cast<float>(product_.second_scale) * static_cast<float>(product_.scale);
      result_at(first + row, column) = Element(times_slope(scaled, first + row, column));
    });
  }

  const products::Product& product_;
  const products::ProductData& data_;
  const products::Operands<int64_t>& item_;
  int first_row_;
  int first_column_;
  unsigned lane_;
  unsigned char* staging_;
  // All from the warp's first row and column on.
  Element* result_;
  const Element* preimage_;
  int rows_;
  int columns_;
  int diagonal_;
};

}  // namespace attentile::cuda::products_kernels
