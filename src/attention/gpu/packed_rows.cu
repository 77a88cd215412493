#include "attention/gpu/packed_rows.hpp"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda {
namespace {

using varlen::PackedTileMap;
using varlen::RowMoves;

constexpr int kThreads = kLoopThreads;
constexpr int kWarps = kThreads / kWarpThreads;

// One block, in which each thread takes a run of sequences.
__global__ void __launch_bounds__(kThreads)
    varlen_placement(const __grid_constant__ PackedTileMap tile_map) {
  __shared__ int good;
  const int run = ceil_div(tile_map.count, kThreads);
  const int begin = smaller<int>(threadIdx.x * run, tile_map.count);
  const int end = smaller(begin + run, tile_map.count);

  if (threadIdx.x == 0) good = tile_map.count;
  __syncthreads();
  for (int index = begin; index < end; ++index) {
    if (!tile_map.is_good(index)) atomicMin(&good, index);
  }
  __syncthreads();
  if (threadIdx.x == 0) tile_map.record_outcome(good);

  varlen::Rows rows;
  for (int index = begin; index < end; ++index) tile_map.advance(rows, index, good);
  rows = {block_prefix<kWarps>(rows.queries).before, block_prefix<kWarps>(rows.keys).before};
  for (int index = begin; index < end; ++index) tile_map.place(rows, index, good);
}

// A warp for each tile.
__global__ void __launch_bounds__(kThreads)
    varlen_tiles(const __grid_constant__ PackedTileMap tile_map) {
  for_each_warp_task(tile_map.queries.tiles + tile_map.keys.tiles,
                     [&](int tile) { tile_map.describe_tile(tile, lane_index(), kWarpThreads); });
}

struct MoveParameters {
  PackedTileMap tile_map;
  RowMoves moves;
};

// A warp for each row.
template <bool kDelivers>
__global__ void __launch_bounds__(kThreads, 4)
    varlen_moves(const __grid_constant__ MoveParameters parameters) {
  const varlen::Share share{static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarpThreads),
                            static_cast<int>(gridDim.x * kWarps), lane_index(), kWarpThreads};
  if constexpr (kDelivers) {
    varlen::deliver_results(parameters.tile_map, parameters.moves, share);
  } else {
    varlen::gather_inputs(parameters.tile_map, parameters.moves, share);
  }
}

template <bool kDelivers>
void launch_moves(const PackedTileMap& tile_map, const RowMoves& moves, void* stream) {
  // In place there are only the spare rows to fill, and usually none.
  const int most_blocks = tile_map.queries.in_place ? 128 : 4096;
  const auto rows = [](const varlen::Side& side) {
    return larger(side.tokens, side.tiles * side.tile_rows);
  };
  const int blocks = ceil_div(larger(rows(tile_map.queries), rows(tile_map.keys)), kWarps);
  if (moves.count == 0 || blocks == 0) return;
  launch_kernel<varlen_moves<kDelivers>>(smaller(blocks, most_blocks), kThreads, stream,
                                         MoveParameters{tile_map, moves});
}

struct SlopeParameters {
  PackedTileMap tile_map;
  varlen::SlopeGradient gradient;
};

// A thread for each slope.
__global__ void __launch_bounds__(kThreads)
    varlen_slope_totals(const __grid_constant__ SlopeParameters parameters) {
  const varlen::SlopeGradient& gradient = parameters.gradient;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index / gradient.heads >= parameters.tile_map.count) return;
  const auto sequence = static_cast<int>(index / gradient.heads);
  const auto head = static_cast<int>(index % gradient.heads);
  write_number(gradient.result, gradient.result.offset(sequence, head, 0),
               static_cast<float>(gradient.total<float>(parameters.tile_map, sequence, head)));
}

}  // namespace

void launch_tile_map(const PackedTileMap& tile_map, void* stream) {
  launch_kernel<varlen_placement>(1, kThreads, stream, tile_map);
  launch_for<varlen_tiles, kWarps>(tile_map.queries.tiles + tile_map.keys.tiles, stream, tile_map);
}

void launch_gather(const PackedTileMap& tile_map, const RowMoves& inputs, void* stream) {
  launch_moves<false>(tile_map, inputs, stream);
}

void launch_delivery(const PackedTileMap& tile_map, const RowMoves& results, void* stream) {
  launch_moves<true>(tile_map, results, stream);
}

void launch_slope_totals(const PackedTileMap& tile_map, const varlen::SlopeGradient& gradient,
                         void* stream) {
  if (gradient.shares == nullptr) return;
  const int64_t blocks = ceil_div<int64_t>(int64_t{tile_map.count} * gradient.heads, kThreads);
  launch_kernel<varlen_slope_totals>(blocks, kThreads, stream, SlopeParameters{tile_map, gradient});
}

}  // namespace attentile::cuda
