// A warp's part of a tensor in global memory that has a number for each score, such as a bias.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "base/cuda/ptx/opaque.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/warp_product.cuh"

namespace attentile::cuda {

// Its type is Element or float32. Rows and columns are those of the warp's registers, which are the
// tensor's own unless kTransposed.
template <typename Element, typename Grid, bool kTransposed>
class ScoreMatrix {
 public:
  // `queries` and `keys` run from the warp's first to the tensor's end.
  ATTENTILE_DEVICE ScoreMatrix(const Numbers& numbers, int item, int head, Range<int> queries,
                               Range<int> keys)
      : numbers_(numbers),
        origin_(numbers.offset(item, head, queries.begin, keys.begin)),
        rows_(opaque(kTransposed ? keys.size() : queries.size())),
        columns_(kTransposed ? queries.size() : keys.size()),
        row_stride_(opaque(kTransposed ? numbers.column : numbers.strides.row)),
        column_stride_(opaque(kTransposed ? numbers.strides.row : numbers.column)) {}

  // Calls visit(value, number) for each value, with 0 for a number past the tensor's end.
  template <typename Visit>
  ATTENTILE_DEVICE void read(MatrixOf<Grid>& matrix, Visit visit) const {
    with_type([&]<typename T>() {
      if constexpr (!kTransposed) {
        if (is_aligned<T>(2)) return read_pairs<T>(matrix, visit);
      }
      matrix.for_each([&](float& value, int slab, int r, int column) {
        visit(value, exists(slab, r, column) ? static_cast<float>(*at<T>(slab, r, column)) : 0);
      });
    });
  }

  // With kRagged, rows that end early leave in vectors too, which costs a few registers.
  template <bool kRagged = false>
  ATTENTILE_DEVICE void write(MatrixOf<Grid>& matrix, Alarm alarm) const {
    static_assert(!kTransposed);
    with_type([&]<typename T>() {
      const int columns = kRagged ? smaller(columns_, int{Grid::kColumns}) : Grid::kColumns;
      if (columns % Vector<T>::kWidth == 0 && is_aligned<T>(Vector<T>::kWidth, columns)) {
        const ResultRows target{{first<T>(), {0, 0, row_stride_}, columns}, alarm};
#pragma unroll
        for (int slab = 0; slab < Grid::kSlabs; ++slab) {
          store_rows<T>(target, slab_span({0, 0, 0, rows_}, slab * kSlabRows), matrix.slabs[slab],
                        {1, 1});
        }
        return;
      }
      matrix.for_each([&](float& value, int slab, int r, int column) {
        if (!exists(slab, r, column)) return;
        *at<T>(slab, r, column) = static_cast<T>(value);
        check_finite(alarm, value);
      });
    });
  }

 private:
  template <typename Run>
  ATTENTILE_DEVICE void with_type(Run run) const {
    if constexpr (!std::is_same_v<Element, float>) {
      if (numbers_.type != ElementType::float32) return run.template operator()<Element>();
    }
    run.template operator()<float>();
  }

  template <typename T>
  ATTENTILE_DEVICE T* first() const {
    return static_cast<T*>(numbers_.data) + origin_;
  }

  template <typename T>
  ATTENTILE_DEVICE T* at(int slab, int r, int column) const {
    return first<T>() + (slab_row(slab, r) * row_stride_ + thread_first_column() * column_stride_) +
           column * column_stride_;
  }

  ATTENTILE_DEVICE bool exists(int slab, int r, int column) const {
    return column < (slab_row(slab, r) < rows_ ? columns_ - thread_first_column() : 0);
  }

  // Whether the warp's rows have so many `columns`, in aligned runs of `count` numbers.
  template <typename T>
  ATTENTILE_DEVICE bool is_aligned(int count, int columns = Grid::kColumns) const {
    const uint64_t places = reinterpret_cast<uintptr_t>(first<T>()) | row_stride_ * sizeof(T);
    return column_stride_ == 1 && columns_ >= columns && places % (count * sizeof(T)) == 0;
  }

  template <typename T, typename Visit>
  ATTENTILE_DEVICE void read_pairs(MatrixOf<Grid>& matrix, Visit visit) const {
    struct alignas(2 * sizeof(T)) Pair {
      T items[2];
    };
    Pair pair;
    matrix.for_each([&](float& value, int slab, int r, int column) {
      const auto* const row = reinterpret_cast<const Pair*>(
          first<T>() + slab_row(slab, r) * row_stride_ + thread_first_column());
      if (column % 2 == 0) pair = slab_row(slab, r) < rows_ ? row[column / 2] : Pair{};
      visit(value, static_cast<float>(pair.items[column % 2]));
    });
  }

  const Numbers& numbers_;
  int64_t origin_;
  int rows_;
  int columns_;
  int64_t row_stride_;
  int64_t column_stride_;
};

}  // namespace attentile::cuda
