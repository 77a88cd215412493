// The gradient of ALiBi slopes that belong to sequences, from the shares of the dense problem's
// rows.
#pragma once

#include <cstdint>

#include "attention/packed/tile_map.hpp"
#include "base/strided.hpp"

namespace attentile::varlen {

struct SlopeGradient {
  const void* shares = nullptr;  // [rows, heads]; null if there is nothing to add
  ElementType share_type = ElementType::absent;
  int heads = 0;
  Numbers result;

  template <typename Wide>
  ATTENTILE_HOST_DEVICE double total(const PackedTileMap& tile_map, int sequence, int head) const {
    const Placed queries = tile_map.sequences[sequence].queries;
    const int64_t first = tile_map.queries.first_dense_row(queries);
    double sum = 0;
    for (int64_t row = first; row < first + queries.tokens.size(); ++row) {
      sum += static_cast<const Wide*>(shares)[row * heads + head];
    }
    return sum;
  }
};

}  // namespace attentile::varlen
