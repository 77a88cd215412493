// V:N:M x dense with mma.sp.
#include "base/cuda/ptx/sparse_mma.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/tile_product.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "vnm/gpu/launches.hpp"
#include "vnm/gpu/tile_feed.cuh"

namespace attentile::cuda::vnm_kernels {
namespace {

template <typename Shape>
using GridOf = WarpGrid<Shape::kRows, Shape::kColumns, Shape::kWarps, Shape::kSlabs>;

template <typename Element, typename Shape>
union ProductMemory {
  Stage<Element, Shape> stages[Shape::kStages];
  uint16_t results[Shape::kRows][Shape::kColumns + 8];  // the padding spreads rows over the banks
};

// A warp's rows of the sparse operand, for one step: two products of 32 gathered columns.
template <typename Element, typename Shape>
struct SparseFragments {
  using Grid = GridOf<Shape>;

  uint32_t values[2][Grid::kSlabs][4];
  uint32_t metadata[Grid::kSlabs];

  ATTENTILE_DEVICE void load(const Stage<Element, Shape>& stage, bool is_sparse) {
    const int lane = lane_index();
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      const int row = Grid::first_row() + slab * kSlabRows;
      metadata[slab] = is_sparse ? stage.metadata[row * vnm::kStepWords + lane] : vnm::kFirstPairs;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_matrices(values[half][slab],
                      shared_address(stage.values) +
                          stage.value_offset(row + lane % 16, half * 2 + lane / 16));
      }
    }
  }

  template <int kHalf>
  ATTENTILE_DEVICE void multiply(MatrixOf<Grid>& sums, const Stage<Element, Shape>& stage) const {
    const uint32_t first = swizzled_offset(kStepColumns, lane_index(), Grid::first_column() / 8);
    static_assert(Grid::kColumns <= kPanelColumns);
#pragma unroll
    for (int vector = 0; vector < Grid::kColumns / 8; ++vector) {
      uint32_t right[4];
      load_transposed_matrices(right, shared_address(stage.gathered) + (first ^ vector * 16) +
                                          kHalf * 32 * kPanelRowBytes);
#pragma unroll
      for (int slab = 0; slab < Grid::kSlabs; ++slab) {
        sparse_multiply_add<Element, kHalf>(sums.slabs[slab].values + vector * 4,
                                            values[kHalf][slab], right, metadata[slab]);
      }
    }
  }
};

// Takes the stages in turn, while the copies of kAhead steps run.
template <typename Element, typename Shape, int kAhead>
class StageRing {
 public:
  ATTENTILE_DEVICE StageRing(TileFeed<Element, Shape>& tile, Stage<Element, Shape>* stages)
      : tile_(tile), stages_(stages) {
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) refill();
  }

  ATTENTILE_DEVICE const Stage<Element, Shape>& wait() {
    wait_for_copies<kAhead - 1>();
    share_tiles();
    return stages_[advance(ready_)];
  }

  ATTENTILE_DEVICE void refill() { tile_.load(stages_[advance(vacant_)], asked_++); }

 private:
  static ATTENTILE_DEVICE int advance(int& slot) {
    const int before = slot;
    slot = slot == Shape::kStages - 1 ? 0 : slot + 1;
    return before;
  }

  TileFeed<Element, Shape>& tile_;
  Stage<Element, Shape>* stages_;
  int ready_ = 0;
  int vacant_ = 0;
  int asked_ = 0;
};

template <typename Element, typename Shape>
ATTENTILE_DEVICE void sum_with_mma(MatrixOf<GridOf<Shape>>& sums, TileFeed<Element, Shape>& tile,
                                   Stage<Element, Shape>* stages) {
  StageRing<Element, Shape, Shape::kStages - 1> ring(tile, stages);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    const auto& stage = ring.wait();
    SparseFragments<Element, Shape> left;
    left.load(stage, tile.is_sparse());
    left.template multiply<0>(sums, stage);
    ring.refill();
    left.template multiply<1>(sums, stage);
  }
}

// The tile leaves through shared memory, so that neighbouring threads write neighbouring elements
// whichever way the result lies.
template <typename Element, typename Shape>
ATTENTILE_DEVICE void write_tile(const vnm::Product& product, const TileFeed<Element, Shape>& tile,
                                 MatrixOf<GridOf<Shape>>& sums,
                                 ProductMemory<Element, Shape>& shared) {
  using Grid = GridOf<Shape>;
#pragma unroll
  for (int i = 0; i < Grid::kSlabs * kThreadRows; ++i) {
    const int row = Grid::first_row() + slab_row(i / 2, i % 2);
    const uint32_t nan = tile.spoiled(row) ? ~0U : 0;
    auto* const words = reinterpret_cast<uint32_t*>(
        &shared.results[row][Grid::first_column() + thread_first_column()]);
#pragma unroll
    for (int column = 0; column < Grid::kColumns; column += 8) {
      words[column / 2] = nan | pack_pair<Element>(sums.at(i / 2, i % 2, column),
                                                   sums.at(i / 2, i % 2, column + 1));
    }
  }
  __syncthreads();

  MatrixItem<uint16_t> out = tile.template of<uint16_t>(product.other);
  out.data = &out(tile.first_row, tile.first_column);
  const bool aligned = reinterpret_cast<uintptr_t>(out.data) % 16 == 0;
  if (aligned && out.column_stride == 1 && out.row_stride % 8 == 0 && tile.columns % 8 == 0) {
#pragma unroll 4
    for (int at = threadIdx.x * 8; at < Shape::kRows * Shape::kColumns; at += Shape::kThreads * 8) {
      const int row = at / Shape::kColumns;
      const int column = at % Shape::kColumns;
      if (row >= tile.rows || column >= tile.columns) continue;
      *reinterpret_cast<uint4*>(&out(row, column)) =
          *reinterpret_cast<const uint4*>(&shared.results[row][column]);
    }
  } else if (aligned && out.row_stride == 1 && out.column_stride % 8 == 0 && tile.rows % 8 == 0) {
    // A pair of lanes fills a sector of 32 bytes.
#pragma unroll 1
    for (int at = threadIdx.x; at < Shape::kRows / 8 * Shape::kColumns; at += Shape::kThreads) {
      const int row = (at / 2 / Shape::kColumns * 2 + at % 2) * 8;
      const int column = at / 2 % Shape::kColumns;
      if (row >= tile.rows || column >= tile.columns) continue;
      const auto pair = [&](int down) {
        return shared.results[row + down][column] |
               static_cast<uint32_t>(shared.results[row + down + 1][column]) << 16;
      };
      *reinterpret_cast<uint4*>(&out(row, column)) = {pair(0), pair(2), pair(4), pair(6)};
    }
  } else {
    const bool down = out.row_stride == 1;
#pragma unroll 1
    for (int at = threadIdx.x; at < Shape::kRows * Shape::kColumns; at += Shape::kThreads) {
      const int row = down ? at % Shape::kRows : at / Shape::kColumns;
      const int column = down ? at / Shape::kRows : at % Shape::kColumns;
      if (row < tile.rows && column < tile.columns) out(row, column) = shared.results[row][column];
    }
  }
}

template <typename Element, int kTile>
__global__ void __launch_bounds__(TileShape<kTile>::kThreads, 1)
    vnm_product(const __grid_constant__ vnm::Product product) {
  using Shape = TileShape<kTile>;
  auto& shared = dynamic_shared_memory<ProductMemory<Element, Shape>>();
  TileFeed<Element, Shape> tile(product);
  MatrixOf<GridOf<Shape>> sums;
  sums.clear();
  sum_with_mma(sums, tile, shared.stages);
  __syncthreads();
  write_tile(product, tile, sums, shared);
}

}  // namespace

void launch_portable_product(const vnm::Product& product, void* stream) {
  constexpr int kFirst = vnm::kFirstPortableTile;
  const auto launch = [&]<typename Element, int kIndex>() {
    using Shape = TileShape<kFirst + kIndex>;
    constexpr size_t kBytes = sizeof(ProductMemory<Element, Shape>);
    static_assert(kBytes <= 81 * 1024);
    launch_kernel<vnm_product<Element, kFirst + kIndex>, kBytes>(Shape::blocks(product),
                                                                 Shape::kThreads, stream, product);
  };
  with_kernel<vnm::kFloat32Tile - kFirst>(product.dense.layout.type, product.tile - kFirst, launch);
}

}  // namespace attentile::cuda::vnm_kernels
