// V:N:M to dense. A block scatters a tile's values over zeros in shared memory, and writes it out
// in vectors whichever way the result lies.
#include "base/cuda/runtime/grid_loops.cuh"
#include "vnm/gpu/launches.hpp"

namespace attentile::cuda::vnm_kernels {
namespace {

using namespace vnm;

constexpr int kThreads = kLoopThreads;

template <typename Bits>
struct alignas(16) ExpandedTile {
  static constexpr int kWidth = 16 / sizeof(Bits);
  static constexpr int kSide = 16 * kWidth;
  static constexpr Bits kNan = static_cast<Bits>(~Bits{0}) >> 1;

  // Rows of the result, or its columns if `down`. The padding spreads them over the banks.
  Bits lines[kSide][kSide + kWidth];

  static ATTENTILE_HOST_DEVICE int64_t count(int64_t size) {
    return ceil_div<int64_t>(size, kSide);
  }

  ATTENTILE_DEVICE void clear() {
    for (unsigned at = threadIdx.x; at < sizeof lines / 16; at += kThreads) {
      reinterpret_cast<uint4*>(lines)[at] = {};
    }
  }

  // The result may reach past the matrix, to pad a stand-in with zeros. A group whose pattern is
  // not valid becomes NaN.
  ATTENTILE_DEVICE void scatter(const SparsityPattern& pattern, const MatrixItem<Bits>& values,
                                int top, int left, bool down) {
    const Format& format = pattern.format;
    const int rows = smaller<int>(kSide, format.rows - top);
    const int right = smaller<int>(left + kSide, format.width);
    if (rows <= 0 || right <= left) return;
    const auto m = static_cast<int>(format.m);
    const auto v = static_cast<unsigned>(format.v);
    const int first_group = left / m;
    const unsigned groups = (right - 1) / m - first_group + 1;
    const auto kept = static_cast<int>(format.kept());
#pragma unroll 2
    for (unsigned at = threadIdx.x; at < rows * groups; at += kThreads) {
      const int row = at / groups;
      const int group = first_group + at % groups;
      const auto put = [&](int column, Bits bits) {
        if (column >= left && column < right)
          (down ? lines[column - left][row] : lines[row][column - left]) = bits;
      };
      bool valid = true;
#pragma unroll
      for (int value = group * 2; value < group * 2 + 2; ++value) {
        if (value >= kept) continue;
        const auto column =
            static_cast<int>(pattern.column_of_value(top + row, (top + row) / v, value));
        valid &= column >= 0;
        put(column, values(top + row, value));
      }
      if (valid) continue;
      const int end = smaller((group + 1) * m, right);
      for (int column = larger(group * m, left); column < end; ++column) put(column, kNan);
    }
  }

  // `out` is the tile's place, with `count` lines of `length` elements as its rows.
  ATTENTILE_DEVICE void write(const MatrixItem<Bits>& out, int count, int length) const {
    const bool vectors = out.column_stride == 1 && out.row_stride % kWidth == 0 &&
                         length % kWidth == 0 && reinterpret_cast<uintptr_t>(out.data) % 16 == 0;
    if (vectors) {
      for (int at = threadIdx.x * kWidth; at < count * kSide; at += kThreads * kWidth) {
        if (at % kSide >= length) continue;
        *reinterpret_cast<uint4*>(&out(at / kSide, at % kSide)) =
            *reinterpret_cast<const uint4*>(&lines[at / kSide][at % kSide]);
      }
      return;
    }
    for (int at = threadIdx.x; at < count * kSide; at += kThreads) {
      if (at % kSide < length) out(at / kSide, at % kSide) = lines[at / kSide][at % kSide];
    }
  }
};

template <typename Bits>
__global__ void __launch_bounds__(kThreads, 2) vnm_expand(const __grid_constant__ CellWalk walk) {
  using Tile = ExpandedTile<Bits>;
  __shared__ Tile tile;
  const int64_t across = Tile::count(walk.cells);
  const int64_t tiles = Tile::count(walk.rows) * across;
  for (int64_t work = blockIdx.x; work < walk.items.count() * tiles; work += gridDim.x) {
    const int64_t item = work / tiles;
    const auto top = static_cast<int>(work % tiles / across * Tile::kSide);
    const auto left = static_cast<int>(work % tiles % across * Tile::kSide);
    tile.clear();
    __syncthreads();
    tile.scatter(SparsityPattern(walk.sparse, walk.items, item),
                 walk.sparse.values.item<Bits>(walk.items, item), top, left, walk.down_first);
    __syncthreads();
    const MatrixItem<Bits> out = walk.dense.item<Bits>(walk.items, item);
    const int rows = smaller<int>(Tile::kSide, walk.rows - top);
    const int columns = smaller<int>(Tile::kSide, walk.cells - left);
    if (walk.down_first) {
      tile.write({&out(top, left), out.column_stride, out.row_stride}, columns, rows);
    } else {
      tile.write({&out(top, left), out.row_stride, out.column_stride}, rows, columns);
    }
    __syncthreads();
  }
}

}  // namespace

void launch_expansion(const CellWalk& walk, void* stream) {
  with_flag(walk.dense.layout.type == ElementType::float32, [&]<bool kWide>() {
    using Bits = std::conditional_t<kWide, uint32_t, uint16_t>;
    const int64_t tiles =
        ExpandedTile<Bits>::count(walk.rows) * ExpandedTile<Bits>::count(walk.cells);
    launch_for<vnm_expand<Bits>, 1>(walk.items.count() * tiles, stream, walk);
  });
}

}  // namespace attentile::cuda::vnm_kernels
