// Pruning, packing and unpacking, and the kernel that puts a pattern in the tensor cores' order.
#include "base/cuda/runtime/grid_loops.cuh"
#include "vnm/gpu/launches.hpp"

namespace attentile::cuda::vnm_kernels {
namespace {

using namespace vnm;

constexpr int kThreads = kLoopThreads;
constexpr int kSlabRows = 16;
constexpr int kCells = kWalkTileRows * kWalkTileCells;

// The blocks that share a tile. A cell of the walks that prune is long work, and gets a thread.
template <CellWalkKind kKind>
constexpr int kTileParts = kKind <= CellWalkKind::pack ? kCells / kThreads : 1;

template <typename Bits, CellWalkKind kKind>
__global__ void __launch_bounds__(kThreads) vnm_walk(const __grid_constant__ CellWalk walk) {
  constexpr int kParts = kTileParts<kKind>;
  // A word is packed by one lane for each group, so that neighbours read and write neighbours.
  constexpr int kLanes = kKind == CellWalkKind::pack ? kWordGroups : 1;
  for (int64_t work = blockIdx.x; work < walk.tiles() * kParts; work += gridDim.x) {
    const WalkTile<Bits, true> tile(walk, work / kParts);
    const int first = (work % kParts * kThreads + threadIdx.x) / kLanes;
#pragma unroll 1
    for (int index = first; index < kCells; index += kThreads * kParts / kLanes) {
      const int64_t row =
          tile.first_row + (walk.down_first ? index % kWalkTileRows : index / kWalkTileCells);
      const int64_t cell =
          tile.first_cell + (walk.down_first ? index / kWalkTileRows : index % kWalkTileCells);
      const bool inside = row < walk.rows && cell < walk.cells;
      const auto block = static_cast<unsigned>(row) / static_cast<unsigned>(walk.sparse.format.v);
      if constexpr (kKind == CellWalkKind::pack) {
        uint32_t bits = inside ? tile.pack_group(row, block, cell, threadIdx.x % kLanes) : 0;
#pragma unroll
        for (int apart = 1; apart < kLanes; apart *= 2)
          bits |= __shfl_xor_sync(kWholeWarp, bits, apart);
        if (inside && threadIdx.x % kLanes == 0) tile.pattern().positions(row, cell) = bits;
      } else if (inside) {
        tile.template visit<kKind>(row, block, cell);
      }
    }
  }
}

// A block takes 16 rows. What is not valid becomes harmless, and its rows are marked as spoiled.
__global__ void __launch_bounds__(kThreads) vnm_prepare(const __grid_constant__ Product product) {
  __shared__ int spoiled[kSlabRows];
  const PreparedPattern& prepared = product.prepared;
  const Format& format = product.first.format;
  const int64_t slabs = prepared.padded_rows / kSlabRows;
  const int steps = static_cast<int>(format.steps());
  for (int64_t work = blockIdx.x; work < prepared.items.count() * slabs; work += gridDim.x) {
    const int64_t item = work / slabs;
    const int64_t first_row = work % slabs * kSlabRows;
    const SparsityPattern pattern(product.first, prepared.items, item);
    if (threadIdx.x < kSlabRows) spoiled[threadIdx.x] = 0;
    __syncthreads();

    // A step is two products. The first two lanes of every four describe the first.
    const auto metadata = prepared.metadata.item<uint32_t>(prepared.items, item);
    const int lane = lane_index();
#pragma unroll 4
    for (int step = threadIdx.x / kWarpThreads; step < steps; step += kThreads / kWarpThreads) {
      const int index = step * kStepWords + lane % 4 / 2;
      const auto half = [&](int row) {
        uint32_t word =
            first_row + row < format.rows ? pattern.word(first_row + row, index) : kFirstPairs;
        if (!pattern.is_valid(word, index)) {
          spoiled[row] = 1;
          word = kFirstPairs;
        }
        return word >> lane % 2 * 16 & 0xffff;
      };
      metadata(step, first_row * kStepWords + lane) = half(lane / 4) | half(lane / 4 + 8) << 16;
    }

    bool astray = false;
    if (format.gathers() && first_row < format.rows) {
      const auto sources = prepared.sources.item<int32_t>(prepared.items, item);
      const int64_t block = first_row / format.v;
#pragma unroll 4
      for (int slot = threadIdx.x; slot < steps * kStepColumns; slot += kThreads) {
        const int64_t column = slot < format.gathered ? pattern.column(block, slot) : -1;
        astray |= slot < format.gathered && column < 0;
        if (first_row == block * format.v) sources(block, slot) = static_cast<int32_t>(column);
      }
    }
    astray = __syncthreads_or(astray) != 0;
    if (threadIdx.x < kSlabRows) {
      prepared.spoiled.item<int32_t>(prepared.items, item)(0, first_row + threadIdx.x) =
          astray || spoiled[threadIdx.x] != 0;
    }
  }
}

}  // namespace

void launch_walk(const CellWalk& walk, void* stream) {
  with_walk_kind(walk.kind, [&]<CellWalkKind kKind>() {
    if constexpr (kKind == CellWalkKind::expand) {
      launch_expansion(walk, stream);
    } else if constexpr (kKind != CellWalkKind::copy) {
      with_flag(walk.dense.layout.type == ElementType::float32, [&]<bool kWide>() {
        using Bits = std::conditional_t<kWide, uint32_t, uint16_t>;
        launch_for<vnm_walk<Bits, kKind>, 1>(walk.tiles() * kTileParts<kKind>, stream, walk);
      });
    }
  });
}

void launch_preparation(const Product& product, void* stream) {
  const int64_t slabs = product.prepared.items.count() * product.prepared.padded_rows / kSlabRows;
  launch_for<vnm_prepare, 1>(slabs, stream, product);
}

}  // namespace attentile::cuda::vnm_kernels
