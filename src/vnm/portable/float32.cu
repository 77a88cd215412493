// V:N:M x dense in float32, by multiply-adds of the kept values alone. A warp takes a few rows,
// and each lane four columns.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "vnm/gpu/launches.hpp"
#include "vnm/gpu/tile_feed.cuh"

namespace attentile::cuda::vnm_kernels {
namespace {

using Shape = TileShape<vnm::kFloat32Tile>;
using FloatStage = Stage<float, Shape>;
constexpr int kWarpRows = Shape::kRows / Shape::kWarps;
static_assert(Shape::kStages == 2 && Shape::kColumns == 4 * kWarpThreads);

struct Stages {
  FloatStage both[2];
};

// Each step is summed apart, which keeps the rounding error of a long sum small.
ATTENTILE_DEVICE void add_step(float (&sums)[4], const FloatStage& stage, int row, bool is_sparse) {
  float terms[4] = {};
#pragma unroll 1
  for (int quarter = 0; quarter < 4; ++quarter) {
    const uint32_t word = stage.metadata[(row / 16 * 8 + row % 8) * 4 + quarter];
    const uint32_t positions = is_sparse ? word >> row % 16 / 8 * 16 : vnm::kFirstPairs;
    const auto* const values =
        reinterpret_cast<const float*>(stage.values + stage.value_offset(row, quarter * 2));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slot = quarter * 16 + i / 2 * 4 + (positions >> 2 * i & 3);
      const float4 right = *reinterpret_cast<const float4*>(
          stage.gathered + swizzled_offset(kStepColumns, slot, lane_index()));
      terms[0] = fmaf(values[i], right.x, terms[0]);
      terms[1] = fmaf(values[i], right.y, terms[1]);
      terms[2] = fmaf(values[i], right.z, terms[2]);
      terms[3] = fmaf(values[i], right.w, terms[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += terms[i];
}

__global__ void __launch_bounds__(Shape::kThreads)
    vnm_float32_product(const __grid_constant__ vnm::Product product) {
  FloatStage* const stages = dynamic_shared_memory<Stages>().both;
  TileFeed<float, Shape> tile(product);
  tile.load(stages[0], 0);
  const int first_row = threadIdx.x / kWarpThreads * kWarpRows;
  float sums[kWarpRows][4] = {};
  for (int step = 0; step < tile.steps; ++step) {
    wait_for_copies();
    __syncthreads();
    tile.load(stages[(step + 1) % 2], step + 1);
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      add_step(sums[row], stages[step % 2], first_row + row, tile.is_sparse());
    }
  }

  const MatrixItem<float> out = tile.of<float>(product.other);
#pragma unroll
  for (int at = 0; at < kWarpRows * 4; ++at) {
    const int row = first_row + at / 4;
    const int column = lane_index() * 4 + at % 4;
    if (row >= tile.rows || column >= tile.columns) continue;
    out(tile.first_row + row, tile.first_column + column) =
        tile.spoiled(row) ? NAN : sums[at / 4][at % 4];
  }
}

}  // namespace

void launch_float32_product(const vnm::Product& product, void* stream) {
  launch_kernel<vnm_float32_product, sizeof(Stages)>(Shape::blocks(product), Shape::kThreads,
                                                     stream, product);
}

}  // namespace attentile::cuda::vnm_kernels
