// The gradient of ALiBi slopes that belong to sequences, from the shares of the dense problem's
// rows.
#pragma once

#include <cstdint>

#include "attention/packed/tile_map.hpp"
#include "base/strided.hpp"

namespace attentile::varlen {

struct SlopeGradient {
  const void* shares = nullptr;  // [rows, heads], in the wide type; null if there is nothing to add
  int heads = 0;
  Numbers result;

  template <typename Wide>
  ATTENTILE_HOST_DEVICE double total(const PackedTileMap& packed_map, int sequence,
                                     int head) const {
    const Placed queries = packed_map.sequences[sequence].queries;
    const int64_t first = packed_map.queries.first_dense_row(queries);
    double sum = 0;
    for (int64_t row = first; row < first + queries.tokens.size(); ++row) {
      sum += static_cast<const Wide*>(shares)[row * heads + head];
    }
    return sum;
  }
};

}  // namespace attentile::varlen
