#include "attention/gpu/alarm.cuh"
#include "attention/gpu/good_sequences.cuh"
#include "attention/gpu/packed_rows.hpp"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/prefix_sum.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda {
namespace {

using varlen::PlacedSequence;

constexpr int kMapThreads = 1024;
constexpr int kWarps = kLoopThreads / kWarpThreads;
constexpr int kMostBlocks = 128;

struct MapParameters {
  varlen::Sequences sequences;
  varlen::PackedTileMap tile_map;
};

// Each thread takes a run of sequences.
ATTENTILE_DEVICE void place_sequences(const MapParameters& parameters) {
  const varlen::Sequences& sequences = parameters.sequences;
  const varlen::PackedTileMap& tile_map = parameters.tile_map;
  const int good = count_good_sequences(sequences);
  const int run = ceil_div(sequences.count, kMapThreads);
  const int begin = smaller<int>(threadIdx.x * run, sequences.count);
  const int end = smaller(begin + run, sequences.count);

  int query_tile = 0;
  int key_tile = 0;
  const auto advance = [&](int index) {
    const PlacedSequence placed{index < good ? sequences.at(index) : varlen::Sequence{}, query_tile,
                                key_tile};
    query_tile += ceil_div(placed.queries.size(), tile_map.queries.tile_rows);
    key_tile += ceil_div(placed.keys.size(), tile_map.keys.tile_rows);
    return placed;
  };
  for (int index = begin; index < end; ++index) advance(index);
  query_tile = block_prefix<kMapThreads / kWarpThreads>(query_tile).before;
  key_tile = block_prefix<kMapThreads / kWarpThreads>(key_tile).before;
  for (int index = begin; index < end; ++index) tile_map.sequences[index] = advance(index);
}

struct FirstTiles {
  const PlacedSequence* sequences;
  bool of_keys;

  ATTENTILE_DEVICE int operator[](int index) const {
    return of_keys ? sequences[index].first_key_tile : sequences[index].first_query_tile;
  }
};

ATTENTILE_DEVICE void find_owner(const MapParameters& parameters, bool of_keys, int tile) {
  const varlen::PackedTileMap& tile_map = parameters.tile_map;
  const FirstTiles first_tiles{tile_map.sequences, of_keys};
  const int index = varlen::first_run_past(first_tiles, parameters.sequences.count - 1, tile);
  const Range<int> tokens =
      of_keys ? tile_map.sequences[index].keys : tile_map.sequences[index].queries;
  const varlen::TileOwners& owners = of_keys ? tile_map.keys : tile_map.queries;
  const int first = (tile - first_tiles[index]) * owners.tile_rows;
  owners.data[tile] =
      first < tokens.size() ? varlen::TileOwner{index, first, tokens} : varlen::TileOwner{};
}

// Every block places all the sequences, and writes the same as the others. That spares a launch.
__global__ void __launch_bounds__(kMapThreads, 1)
    varlen_tile_map(const __grid_constant__ MapParameters parameters) {
  place_sequences(parameters);
  __syncthreads();
  const int query_tiles = parameters.tile_map.queries.tiles;
  for_each_thread_task(query_tiles + parameters.tile_map.keys.tiles, [&](int tile) {
    const bool of_keys = tile >= query_tiles;
    find_owner(parameters, of_keys, of_keys ? tile - query_tiles : tile);
  });
}

// A warp for each row.
__global__ void __launch_bounds__(kLoopThreads)
    varlen_spare_rows(const __grid_constant__ varlen::SpareRows spare) {
  const int good = count_good_sequences(spare.sequences);
  spare.fill(good, {static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarpThreads),
                    static_cast<int>(gridDim.x * kWarps), lane_index(), kWarpThreads});
}

// The gradient has a stride of 0 where all sequences, or all heads, share a slope.
ATTENTILE_HOST_DEVICE int own_count(int64_t stride, int count) { return stride == 0 ? 1 : count; }

ATTENTILE_HOST_DEVICE int64_t count_slopes(const SlopeTotals& totals) {
  const RowStrides& strides = totals.gradient.strides;
  return int64_t{own_count(strides.batch, totals.sequences)} *
         own_count(strides.head, totals.heads);
}

// A warp for each slope.
__global__ void __launch_bounds__(kLoopThreads)
    varlen_slope_totals(const __grid_constant__ SlopeTotals totals) {
  const Numbers& gradient = totals.gradient;
  const varlen::TileOwners& owners = totals.tile_map.queries;
  const int heads = own_count(gradient.strides.head, totals.heads);
  for_each_warp_task(count_slopes(totals), [&](int64_t slope) {
    const auto sequence = static_cast<int>(slope / heads);
    const auto first_head = static_cast<int>(slope % heads);
    const PlacedSequence& placed = totals.tile_map.sequences[sequence];
    const int tiles = gradient.strides.batch == 0
                          ? owners.tiles
                          : ceil_div(placed.queries.size(), owners.tile_rows);
    double sum = 0;
    for (int head = first_head; head < totals.heads; head += heads) {
      const double* const shares =
          totals.shares +
          (int64_t{head} * owners.tiles + placed.first_query_tile) * totals.shares_per_tile;
      for (int i = lane_index(); i < tiles * totals.shares_per_tile; i += kWarpThreads)
        sum += shares[i];
    }
    const auto total = static_cast<float>(warp_total(sum));
    if (lane_index() != 0) return;
    write_number(gradient, gradient.offset(sequence, first_head, 0), total);
    check_finite(totals.alarm, total);
  });
}

}  // namespace

void launch_tile_map(const varlen::Sequences& sequences, const varlen::PackedTileMap& tile_map,
                     void* stream) {
  const int blocks = ceil_div(tile_map.queries.tiles + tile_map.keys.tiles, kMapThreads);
  launch_kernel<varlen_tile_map>(smaller(blocks, kMostBlocks), kMapThreads, stream,
                                 MapParameters{sequences, tile_map});
}

void launch_spare_rows(const varlen::SpareRows& spare, void* stream) {
  const int blocks =
      ceil_div(larger(spare.sequences.queries.tokens, spare.sequences.keys.tokens), kWarps);
  if (spare.count == 0 || blocks == 0) return;
  launch_kernel<varlen_spare_rows>(smaller(blocks, kMostBlocks), kLoopThreads, stream, spare);
}

void launch_slope_totals(const SlopeTotals& totals, void* stream) {
  launch_for<varlen_slope_totals, kWarps>(count_slopes(totals), stream, totals);
}

}  // namespace attentile::cuda
