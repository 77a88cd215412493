// Sums again, from the kept elements alone, the results that came out NaN in a product with an
// expanded matrix.
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/plain_sums.cuh"
#include "vnm/gpu/launches.hpp"

namespace attentile::cuda::vnm_kernels {
namespace {

using namespace vnm;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kTileRows = 16;
constexpr int kTileColumns = 4096;

using TileSums = PlainSums<kTileRows>;

// One item of a matrix, whose type is known only at run time.
struct Elements {
  Numbers numbers;
  int64_t first;
  const Layout& layout;

  ATTENTILE_DEVICE Elements(const MatrixBatch& matrix, const MatrixItems& items, int64_t item)
      : numbers{.data = matrix.data, .strides = {}, .type = matrix.layout.type},
        first(items.offset(matrix.layout, item)),
        layout(matrix.layout) {}

  ATTENTILE_DEVICE int64_t offset(int row, int column) const {
    return first + row * layout.row + column * layout.column;
  }
  ATTENTILE_DEVICE float operator()(int row, int column) const {
    return read_number(numbers, offset(row, column));
  }
};

// An operand as the product sees it. A group whose pattern is not valid is NaN, as when expanded.
class Factor {
 public:
  ATTENTILE_DEVICE Factor(const Operand& matrix, const MatrixItems& items, int64_t item)
      : matrix_(matrix), values_(matrix.values, items, item), pattern_(matrix, items, item) {}

  ATTENTILE_DEVICE float operator()(int row, int column) const {
    if (!matrix_.sparse()) return present(values_(row, column));
    return stored_at(matrix_.transposed ? column : row, matrix_.transposed ? row : column);
  }

 private:
  ATTENTILE_DEVICE float stored_at(unsigned row, unsigned column) const {
    const Format& format = matrix_.format;
    const unsigned block = row / static_cast<unsigned>(format.v);
    const int first = static_cast<int>(column / static_cast<unsigned>(format.m)) * 2;
    float found = kAbsent;
#pragma unroll 1
    for (int value = first; value < first + 2 && value < format.kept(); ++value) {
      const int64_t place = pattern_.column_of_value(row, block, value);
      if (place < 0) return NAN;
      if (place == column) found = present(values_(row, value));
    }
    return found;
  }

  const Operand& matrix_;
  Elements values_;
  SparsityPattern pattern_;
};

struct Shared {
  TileSums::Scratch scratch[kWarps];
  // The first term that each row has, and the left factor there.
  int first_terms[kTileRows];
  float first_factors[kTileRows];
};

class Tile {
 public:
  ATTENTILE_DEVICE Tile(const NanRedo& step, int64_t item, int top, int left)
      : step_(step),
        item_(item),
        out_(step.out, step.items, item),
        top_(top),
        rows_(smaller<int>(kTileRows, step.rows - top)),
        columns_{left, smaller<int>(left + kTileColumns, step.columns)} {}

  // What is not finite in one factor meets every row or column of an expanded one, as a zero or as
  // a value. So if the tile has a false NaN, its first row or its first column is not all finite.
  template <typename Element>
  ATTENTILE_DEVICE bool is_doubtful() const {
    // No branch comes between the loads, since a clean call waits for nothing else.
    const auto mark = [&](int row, int column) {
      const int64_t at =
          out_.offset(top_ + smaller(row, rows_ - 1), smaller(column, columns_.end - 1));
      return static_cast<float>(static_cast<const Element*>(out_.numbers.data)[at]) * 0;
    };
    float marks = mark(threadIdx.x, columns_.begin);
#pragma unroll
    for (int i = 0; i < kTileColumns; i += kThreads)
      marks += mark(0, columns_.begin + i + threadIdx.x);
    return __syncthreads_or(is_nan(marks)) != 0;
  }

  ATTENTILE_DEVICE void redo(Shared& shared) const {
    const Factor left(step_.left, step_.items, item_);
    const Factor right(step_.right, step_.items, item_);
    const int warp = threadIdx.x / kWarpThreads;
    for (int row = warp; row < rows_; row += kWarps) find_first_term(left, row, shared);
    __syncthreads();
#pragma unroll 1
    for (int first = columns_.begin + warp * kWarpThreads; first < columns_.end;
         first += kThreads) {
      const int column = first + lane_index();
      TileSums sums(column < columns_.end ? doubtful_rows(right, column, shared) : 0,
                    shared.scratch[warp]);
      sums.add(
          {0, static_cast<int>(step_.terms)},
          [&](int row, int term) { return row < rows_ ? left(top_ + row, term) : kAbsent; },
          [&](int term) { return right(term, column); });
      sums.finish([&](int row, float sum) {
        write_number(out_.numbers, out_.offset(top_ + row, column), sum);
      });
    }
  }

 private:
  ATTENTILE_DEVICE void find_first_term(const Factor& left, int row, Shared& shared) const {
    if (lane_index() == 0) shared.first_factors[row] = kAbsent;
    __syncwarp();
#pragma unroll 1
    for (int term = lane_index(); term - lane_index() < step_.terms; term += kWarpThreads) {
      const float factor = term < step_.terms ? left(top_ + row, term) : kAbsent;
      const unsigned found = __ballot_sync(kWholeWarp, !is_absent(factor));
      if (found == 0) continue;
      if (lane_index() != __ffs(static_cast<int>(found)) - 1) return;
      shared.first_terms[row] = term;
      shared.first_factors[row] = factor;
      return;
    }
  }

  // A result whose first term is NaN is right as it is, so inputs full of NaN cost little.
  ATTENTILE_DEVICE uint32_t doubtful_rows(const Factor& right, int column,
                                          const Shared& shared) const {
    uint32_t rows = 0;
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      if (const float x = shared.first_factors[row]; !is_absent(x)) {
        if (is_nan(x) && !step_.right.sparse()) continue;
        const float y = right(shared.first_terms[row], column);
        if (!is_absent(y) && is_nan(x * y)) continue;
      }
      if (is_nan(out_(top_ + row, column))) rows |= 1U << row;
    }
    return rows;
  }

  const NanRedo& step_;
  int64_t item_;
  Elements out_;
  int top_;
  int rows_;
  Range<int> columns_;
};

ATTENTILE_HOST_DEVICE int64_t tiles_down(const NanRedo& step) {
  return ceil_div<int64_t>(step.rows, kTileRows);
}

ATTENTILE_HOST_DEVICE int64_t tiles_of_item(const NanRedo& step) {
  return tiles_down(step) * ceil_div<int64_t>(step.columns, kTileColumns);
}

__global__ void __launch_bounds__(kThreads, 2) vnm_redo_nans(const __grid_constant__ NanRedo step) {
  __shared__ Shared shared;
  const int64_t tiles = tiles_of_item(step);
  for (int64_t work = blockIdx.x; work < step.items.count() * tiles; work += gridDim.x) {
    const Tile tile(step, work / tiles,
                    static_cast<int>(work % tiles % tiles_down(step)) * kTileRows,
                    static_cast<int>(work % tiles / tiles_down(step)) * kTileColumns);
    const bool doubtful = with_number_type(
        step.out.layout.type, [&]<typename Element>() { return tile.is_doubtful<Element>(); });
    if (doubtful) tile.redo(shared);
  }
}

}  // namespace

void launch_nan_redo(const NanRedo& step, void* stream) {
  launch_for<vnm_redo_nans, 1, kThreads>(step.items.count() * tiles_of_item(step), stream, step);
}

}  // namespace attentile::cuda::vnm_kernels
