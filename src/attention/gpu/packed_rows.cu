#include "attention/gpu/packed_rows.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/prefix_sum.cuh"

namespace attentile::cuda {
namespace {

using varlen::PackedTileMap;
using varlen::RowMoves;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpThreads;

// One block, in which each thread takes a run of sequences.
__global__ void __launch_bounds__(kThreads)
    varlen_placement(const __grid_constant__ PackedTileMap packed_map) {
  __shared__ int good;
  const int run = ceil_div(packed_map.count, kThreads);
  const int begin = smaller<int>(threadIdx.x * run, packed_map.count);
  const int end = smaller(begin + run, packed_map.count);

  if (threadIdx.x == 0) good = packed_map.count;
  __syncthreads();
  for (int index = begin; index < end; ++index) {
    if (!packed_map.is_good(index)) atomicMin(&good, index);
  }
  __syncthreads();
  if (threadIdx.x == 0) packed_map.record_outcome(good);

  varlen::Rows rows;
  for (int index = begin; index < end; ++index) packed_map.advance(rows, index, good);
  rows = {block_prefix<kWarps>(rows.queries).before, block_prefix<kWarps>(rows.keys).before};
  for (int index = begin; index < end; ++index) packed_map.place(rows, index, good);
}

// A warp for each tile.
__global__ void __launch_bounds__(kThreads)
    varlen_tiles(const __grid_constant__ PackedTileMap packed_map) {
  const int tile = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
  if (tile < packed_map.queries.tiles + packed_map.keys.tiles) {
    packed_map.describe_tile(tile, lane_index(), kWarpThreads);
  }
}

struct MoveParameters {
  PackedTileMap packed_map;
  RowMoves moves;
};

// A warp for each row.
template <bool kDelivers>
__global__ void __launch_bounds__(kThreads, 4)
    varlen_moves(const __grid_constant__ MoveParameters parameters) {
  const varlen::Share share{static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarpThreads),
                            static_cast<int>(gridDim.x * kWarps), lane_index(), kWarpThreads};
  if constexpr (kDelivers) {
    varlen::deliver_results(parameters.packed_map, parameters.moves, share);
  } else {
    varlen::gather_inputs(parameters.packed_map, parameters.moves, share);
  }
}

template <bool kDelivers>
void launch_moves(const PackedTileMap& packed_map, const RowMoves& moves, void* stream) {
  // In place there are only the spare rows to fill, and usually none.
  const int most_blocks = packed_map.queries.in_place ? 128 : 4096;
  const auto rows = [](const varlen::Side& side) {
    return larger(side.tokens, side.tiles * side.tile_rows);
  };
  const int blocks = ceil_div(larger(rows(packed_map.queries), rows(packed_map.keys)), kWarps);
  if (moves.count == 0 || blocks == 0) return;
  launch_kernel<varlen_moves<kDelivers>>(smaller(blocks, most_blocks), kThreads, stream,
                                         MoveParameters{packed_map, moves});
}

struct SlopeParameters {
  PackedTileMap packed_map;
  varlen::SlopeGradient gradient;
};

// A thread for each slope.
__global__ void __launch_bounds__(kThreads)
    varlen_slope_totals(const __grid_constant__ SlopeParameters parameters) {
  const varlen::SlopeGradient& gradient = parameters.gradient;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index / gradient.heads >= parameters.packed_map.count) return;
  const auto sequence = static_cast<int>(index / gradient.heads);
  const auto head = static_cast<int>(index % gradient.heads);
  write_number(gradient.result, gradient.result.offset(sequence, head, 0),
               static_cast<float>(gradient.total<float>(parameters.packed_map, sequence, head)));
}

}  // namespace

void launch_tile_map(const PackedTileMap& packed_map, void* stream) {
  launch_kernel<varlen_placement>(1, kThreads, stream, packed_map);
  const int64_t tiles = int64_t{packed_map.queries.tiles} + packed_map.keys.tiles;
  if (tiles > 0)
    launch_kernel<varlen_tiles>(ceil_div<int64_t>(tiles, kWarps), kThreads, stream, packed_map);
}

void launch_gather(const PackedTileMap& packed_map, const RowMoves& inputs, void* stream) {
  launch_moves<false>(packed_map, inputs, stream);
}

void launch_delivery(const PackedTileMap& packed_map, const RowMoves& results, void* stream) {
  launch_moves<true>(packed_map, results, stream);
}

void launch_slope_totals(const PackedTileMap& packed_map, const varlen::SlopeGradient& gradient,
                         void* stream) {
  if (gradient.shares == nullptr) return;
  const int64_t blocks = ceil_div<int64_t>(int64_t{packed_map.count} * gradient.heads, kThreads);
  launch_kernel<varlen_slope_totals>(blocks, kThreads, stream,
                                     SlopeParameters{packed_map, gradient});
}

}  // namespace attentile::cuda
