// A sequence's keys, and the rows of one of its tasks.
#pragma once

#include <cstdint>

#include "attention/decode/tier.cuh"

namespace attentile::cuda::decode {

// Queries are numbered by their rows on the token axis, so packed ones do not start at 0.
class Sequence {
 public:
  // It is empty if the sequence is left to another kernel.
  static ATTENTILE_DEVICE Range<int> tokens_of(const Parameters& call, int item) {
    if (!call.cache.packed()) return {0, call.queries};
    const auto [begin, end] = call.cache.query_tokens(item);
    const Range<int> tokens{static_cast<int>(begin), static_cast<int>(end)};
    return tokens.size() <= call.most_queries ? tokens : Range<int>{};
  }

  ATTENTILE_DEVICE Sequence(const Parameters& call, int item) {
    const CacheIndex& cache = call.cache;
    const int length = cache.present() ? static_cast<int>(cache.length(item)) : call.keys;
    const int own_offset = call.query_offsets.present() ? call.query_offsets.at(item, 0, 0) : 0;
    tokens_ = tokens_of(call, item);
    const int appended = cache.packed() ? smaller(queries(), call.new_keys) : call.new_keys;
    spoiled_ = length < 0 || length > call.keys - appended;
    keys_ = spoiled_ ? 0 : length + appended;
    query_offset_ =
        cache.places_queries ? keys_ - tokens_.end : call.query_offset + own_offset - tokens_.begin;
    const auto narrow = [&](int64_t key) {
      return static_cast<int>(clamped<int64_t>(key, -call.queries, keys_));
    };
    first_band_ = {narrow(query_offset_ - call.band.left),
                   narrow(query_offset_ + call.band.right + 1)};
  }

  ATTENTILE_DEVICE Range<int> tokens() const { return tokens_; }
  ATTENTILE_DEVICE int queries() const { return tokens_.end - tokens_.begin; }
  // Its length is bad, and it is given no keys.
  ATTENTILE_DEVICE bool spoiled() const { return spoiled_; }
  ATTENTILE_DEVICE int64_t query_offset() const { return query_offset_; }

  // The keys that the band leaves to any of these queries.
  ATTENTILE_DEVICE Range<int> band_of(int first_query, int last_query) const {
    return {clamped(first_band_.begin + first_query, 0, keys_),
            clamped(first_band_.end + last_query, 0, keys_)};
  }

 private:
  Range<int> tokens_;
  bool spoiled_;
  int keys_;
  int64_t query_offset_;
  Range<int> first_band_;  // of query 0, reaching below key 0 as far as that matters
};

struct Task {
  int item;
  int first_head;
  int first_row;  // of the group's, among which the head varies fastest
  int rows;
  int first_column;

  ATTENTILE_DEVICE Task(const Parameters& call, const DecodeTiles& tiles, int of_item,
                        const Sequence& sequence, int index)
      : item(of_item), first_column(0) {
    if (tiles.column_parts > 1) {
      first_column = index % tiles.column_parts * tiles.columns;
      index /= tiles.column_parts;
    }
    const int row_tiles = tiles.row_tiles(sequence.queries());
    const int group = row_tiles == 1 ? index : static_cast<unsigned>(index) / row_tiles;
    const int turn = index - group * row_tiles;
    first_head = group * tiles.group_heads;
    // Early and late queries alternate, so that neighbouring causal tasks add up to the same work.
    const int tile = turn & 1 ? row_tiles - 1 - (turn >> 1) : turn >> 1;
    first_row = sequence.tokens().begin * tiles.group_heads + tile * tiles.tile_rows();
    rows = smaller(tiles.tile_rows(), sequence.tokens().end * tiles.group_heads - first_row);
  }

  struct Place {
    int head;
    int query;
  };

  ATTENTILE_DEVICE Place place(const Parameters& call, int row) const {
    const auto [query, head] = call.group_heads.divide(first_row + row);
    return {first_head + head, query};
  }

  // {0, 0} if the row sees none, or lies past the last.
  ATTENTILE_DEVICE Range<int> keys_of(const Parameters& call, const Sequence& sequence,
                                      int row) const {
    const auto [head, query] = place(call, row);
    Range<int> keys = sequence.band_of(query, query);
    if (const auto& ranges = call.key_ranges; ranges.present() && row < rows) [[unlikely]] {
      keys = keys.intersect({ranges.at(item, head, query, 0), ranges.at(item, head, query, 1)});
    }
    return keys.empty() || row >= rows ? Range<int>{} : keys;
  }
};

}  // namespace attentile::cuda::decode
