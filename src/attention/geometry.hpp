// Which keys each query sees, in the form that GPU kernels walk: a run of keys for each query, and
// for dense masks and biases a map of the cells that can be skipped.
#pragma once

#include <cstdint>

#include "attention/cached/page_table.hpp"
#include "attention/packed/tile_map.hpp"
#include "base/key_range.hpp"
#include "base/strided.hpp"

namespace attentile {

// What a scan of a dense mask or bias leaves behind.
struct Scan {
  static constexpr int kCell = 64;  // queries and keys
  enum CellFlags : uint8_t {
    kVisible = 1,  // something in the cell is not hidden
    kMatters = 2,  // the bounding ranges do not tell all: the bits, or the bias, must be read
  };

  Strided<const uint8_t> cells;
  Strided<const Range<int>> bounding_ranges;  // of each query's visible keys

  // The union over the cells that a block touches. Neither range may be empty.
  ATTENTILE_HOST_DEVICE int flags(int item, int head, Range<int> queries, Range<int> keys) const {
    if (!cells.present()) return kVisible;
    int all = 0;
    const uint8_t* row = &cells.at(item, head, queries.begin / kCell);
    const int step = static_cast<int>(cells.column);
    ATTENTILE_KEEP_ROLLED
    for (int query = queries.begin / kCell * kCell; query < queries.end; query += kCell) {
      ATTENTILE_KEEP_ROLLED
      for (int column = keys.begin / kCell; column * kCell < keys.end; ++column)
        all |= row[column * step];
      row += cells.strides.row;
    }
    return all;
  }
};

enum TileFlags : int {
  kTileLive = 1,
  kTileMasked = 2,  // the mask's bits must be applied
  kTileBiased = 4,  // the bias must be added
};

struct Geometry {
  Band band;
  int64_t query_offset = 0;
  Strided<const int32_t> query_offsets;
  Strided<const int32_t> key_ranges;
  Scan mask;
  Scan bias;
  Strided<const uint32_t> mask_bits;  // key j is bit j % 32 of word j / 32
  int queries = 0;
  int keys = 0;
  PageTable pages;
  const varlen::PlacedSequence* sequences = nullptr;  // the items, if they are packed

  // Where an item's rows lie in the tensors. Everything else here counts from the first of them.
  ATTENTILE_HOST_DEVICE Range<int> query_tokens(int item) const {
    return sequences != nullptr ? sequences[item].queries : Range<int>{0, queries};
  }
  ATTENTILE_HOST_DEVICE Range<int> key_tokens(int item) const {
    return sequences != nullptr ? sequences[item].keys : Range<int>{0, keys};
  }

  ATTENTILE_HOST_DEVICE bool scanned() const {
    return mask.cells.present() || bias.cells.present();
  }

  // Whether tiles of keys must start at a multiple of Scan::kCell.
  ATTENTILE_HOST_DEVICE bool aligned() const {
    static_assert(Scan::kCell == PageTable::kAlignment);
    return scanned() || pages.present();
  }

  // False if the band alone decides.
  ATTENTILE_HOST_DEVICE bool irregular() const { return key_ranges.present() || scanned(); }

  ATTENTILE_HOST_DEVICE int64_t offset_of(int item) const {
    if (sequences != nullptr) return sequences[item].position;
    return query_offsets.present() ? query_offsets.at(item, 0, 0) : query_offset;
  }

  // The bounding range of the band over a run of queries, which must not be empty.
  ATTENTILE_HOST_DEVICE Range<int> band_of(int item, Range<int> some) const {
    const int64_t offset = offset_of(item);
    const int count = key_tokens(item).size();
    return {static_cast<int>(band.keys_of(offset + some.begin, count).begin),
            static_cast<int>(band.keys_of(offset + some.end - 1, count).end)};
  }

  // Within [0, keys], and {0, 0} if empty. A dense mask may hide more inside it.
  ATTENTILE_HOST_DEVICE Range<int> keys_of(int item, int head, int query) const {
    Range<int> range = band_of(item, {query, query + 1});
    if (key_ranges.present()) {
      range = range.intersect(
          {key_ranges.at(item, head, query, 0), key_ranges.at(item, head, query, 1)});
    }
    if (mask.bounding_ranges.present())
      range = range.intersect(mask.bounding_ranges.at(item, head, query));
    if (bias.bounding_ranges.present())
      range = range.intersect(bias.bounding_ranges.at(item, head, query));
    return range.empty() ? Range<int>{} : range;
  }

  // TileFlags for a block of real queries and keys; 0 if the mask or the bias hides all of it.
  ATTENTILE_HOST_DEVICE int tile_flags(int item, int head, Range<int> some_queries,
                                       Range<int> some_keys) const {
    const int of_mask = mask.flags(item, head, some_queries, some_keys);
    const int of_bias = bias.flags(item, head, some_queries, some_keys);
    if ((of_mask & of_bias & Scan::kVisible) == 0) return 0;
    return kTileLive | ((of_mask & Scan::kMatters) != 0 ? kTileMasked : 0) |
           ((of_bias & Scan::kMatters) != 0 ? kTileBiased : 0);
  }

  // The mask's bits for the 32 keys from 32 * word on. Any indices past the end are safe.
  ATTENTILE_HOST_DEVICE uint32_t mask_word(int item, int head, int query, int word) const {
    return mask_bits.at(item, head, smaller(query, queries - 1), smaller(word, (keys - 1) / 32));
  }
};

}  // namespace attentile
