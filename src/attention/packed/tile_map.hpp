// Packed sequences as the batch of a GPU's tiled kernels.
//
// Each sequence is a batch item, whose queries and keys are counted from its first. The tile map
// gives it whole tiles, so that no tile holds two sequences. Only the numbering of the tiles is
// padded: the tensors stay where they are.
#pragma once

#include <cstdint>

#include "attention/packed/sequences.hpp"

namespace attentile::varlen {

// The most tiles that the sequences can need, whatever their lengths.
constexpr int64_t most_tiles(int64_t tokens, int64_t sequences, int64_t tile_rows) {
  return (tokens + smaller(sequences, tokens) * (tile_rows - 1)) / tile_rows;
}

// A sequence that is not run has no tokens.
struct alignas(16) PlacedSequence : Sequence {
  int first_query_tile = 0;
  int first_key_tile = 0;
};

// All zeros for a tile past the last sequence.
struct alignas(16) TileOwner {
  int sequence = 0;
  int first = 0;  // the tile's first row, counted in the sequence
  Range<int> tokens;
};

// Of the queries' tiles, or of the keys'. A kernel's own tiles must divide them.
struct TileOwners {
  TileOwner* data = nullptr;  // null unless the sequences are packed
  int tile_rows = 1;
  int tiles = 0;

  ATTENTILE_HOST_DEVICE bool present() const { return data != nullptr; }

  // From a row of the map to the end of its sequence, which may lie before that row.
  ATTENTILE_HOST_DEVICE RowSpan rows_from(int head, unsigned row) const {
    const TileOwner owner = data[row / static_cast<unsigned>(tile_rows)];
    const int first = owner.first + static_cast<int>(row % static_cast<unsigned>(tile_rows));
    return {owner.sequence, head, first, owner.tokens.end - owner.tokens.begin - first};
  }

  // The same rows, as they lie in the tensors.
  ATTENTILE_HOST_DEVICE RowSpan tokens_from(int head, unsigned row) const {
    RowSpan rows = rows_from(head, row);
    rows.first += data[row / static_cast<unsigned>(tile_rows)].tokens.begin;
    return rows;
  }
};

struct PackedTileMap {
  PlacedSequence* sequences = nullptr;  // null unless the sequences are packed
  TileOwners queries;
  TileOwners keys;
};

}  // namespace attentile::varlen
