#include <algorithm>

#include "attention/cpu/passes.hpp"
#include "base/cpu/simd/run.hpp"

namespace attentile::cpu {
namespace {

void lay_out(const varlen::PackedTileMap& tile_map) {
  tile_map.record_outcome(tile_map.count);
  varlen::Rows rows;
  for (int index = 0; index < tile_map.count; ++index) tile_map.place(rows, index, tile_map.count);
  // The kernels visit the tokens outside every sequence too.
  if (tile_map.queries.in_place) {
    const int64_t tokens = tile_map.queries.tokens;
    const varlen::AlibiRows& alibi = tile_map.alibi;
    std::fill_n(tile_map.key_ranges, tokens, Range<int>{});
    if (alibi.query_offsets != nullptr) std::fill_n(alibi.query_offsets, tokens, 0);
    if (alibi.slopes != nullptr) {
      std::fill_n(alibi.slopes, tokens * alibi.heads * alibi.slope_bytes, std::byte{});
    }
  }
  for (int tile = 0; tile < tile_map.queries.tiles + tile_map.keys.tiles; ++tile) {
    tile_map.describe_tile(tile, 0, 1);
  }
}

template <typename Wide>
void write_slope_totals(const varlen::PackedTileMap& tile_map,
                        const varlen::SlopeGradient& gradient) {
  const Numbers& result = gradient.result;
  const baseline::Run elements{static_cast<std::byte*>(result.data), result.type, 1};
  for (int sequence = 0; sequence < tile_map.count; ++sequence) {
    for (int head = 0; head < gradient.heads; ++head) {
      baseline::write_first(static_cast<Wide>(gradient.total<Wide>(tile_map, sequence, head)),
                            elements.from(result.offset(sequence, head, 0)));
    }
  }
}

varlen::Share share_of(int64_t item, int workers) {
  return {static_cast<int>(item), workers, 0, 1};
}

}  // namespace

void gather_packed_inputs(const BoundTileMap& bound, int workers, const Threads& threads) {
  lay_out(bound.map);
  for_each_item(threads, workers, workers, [&](int64_t /*worker*/, int64_t item) {
    varlen::gather_inputs(bound.map, bound.inputs, share_of(item, workers));
  });
}

void deliver_packed_results(const BoundTileMap& bound, int workers, const Threads& threads) {
  for_each_item(threads, workers, workers, [&](int64_t /*worker*/, int64_t item) {
    varlen::deliver_results(bound.map, bound.results, share_of(item, workers));
  });
  const varlen::SlopeGradient& slopes = bound.slope_gradient;
  if (slopes.shares == nullptr) return;
  slopes.share_type == ElementType::float64 ? write_slope_totals<double>(bound.map, slopes)
                                            : write_slope_totals<float>(bound.map, slopes);
}

}  // namespace attentile::cpu
