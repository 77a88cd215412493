// Packed sequences as one dense attention problem.
//
// The tile map gives each sequence whole tiles of rows, so that no tile of a kernel holds two
// sequences. Tensors are copied into it, or else stay in place while kernels look their tiles up.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/host_device.hpp"
#include "base/key_range.hpp"
#include "base/strided.hpp"

namespace attentile::varlen {

// The most tiles that the sequences can need, whatever their lengths.
constexpr int64_t most_tiles(int64_t tokens, int64_t sequences, int64_t tile_rows) {
  return (tokens + smaller(sequences, tokens) * (tile_rows - 1)) / tile_rows;
}

// A sequence's queries, or its keys.
struct Placed {
  Range<int> tokens;
  int first_row = 0;  // in the tile map

  ATTENTILE_HOST_DEVICE int end_row() const { return first_row + tokens.size(); }

  // The token in a row of the tile map is the row plus this.
  ATTENTILE_HOST_DEVICE int shift() const { return tokens.begin - first_row; }

  ATTENTILE_HOST_DEVICE Range<int> tokens_in(int row, int rows) const {
    const Range<int> some = tokens.intersect({row + shift(), row + shift() + rows});
    return some.empty() ? Range<int>{} : some;
  }
};

struct alignas(16) Sequence {
  Placed queries;
  Placed keys;
  int64_t position = 0;  // of the first query among the keys
};

// The caller's cumulative lengths, which may hold anything.
struct Offsets {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  ATTENTILE_HOST_DEVICE int64_t operator[](int64_t index) const {
    return wide ? static_cast<const int64_t*>(data)[index * stride]
                : static_cast<const int32_t*>(data)[index * stride];
  }
};

struct SideShape {
  int tokens = 0;
  int longest = 0;
  int tile_rows = 1;
  int tiles = 0;
  bool in_place = false;
};

struct Side : SideShape {
  Offsets offsets;
  Sequence* owners = nullptr;  // of each tile; empty past the last sequence

  ATTENTILE_HOST_DEVICE bool holds(int sequence) const {
    const int64_t begin = offsets[sequence];
    const int64_t end = offsets[sequence + 1];
    return 0 <= begin && begin <= end && end <= tokens && end - begin <= longest;
  }

  ATTENTILE_HOST_DEVICE int first_dense_row(const Placed& placed) const {
    return in_place ? placed.tokens.begin : placed.first_row;
  }

  // For sequences that it holds.
  ATTENTILE_HOST_DEVICE Range<int> tokens_of(Range<int> sequences) const {
    return {static_cast<int>(offsets[sequences.begin]), static_cast<int>(offsets[sequences.end])};
  }
};

// Only the sequences before the first bad offset are run, since later ones may overlap them.
struct Outcome {
  Range<int> queries;
  Range<int> keys;
  bool spoiled = false;
};

struct Rows {
  int queries = 0;
  int keys = 0;
};

// ALiBi's slopes and positions belong to sequences, so the dense problem gets them for each row.
struct AlibiRows {
  int32_t* query_offsets = nullptr;  // null without ALiBi
  std::byte* slopes = nullptr;       // [rows, heads]; null if all sequences have the same
  Strided<const std::byte> given;    // the sequences' slopes
  int heads = 0;
  int slope_bytes = 0;
};

struct PackedTileMap {
  int count = 0;
  Side queries;
  Side keys;

  Band band;
  bool has_position = false;
  int64_t position = 0;
  Strided<const int32_t> positions;

  Sequence* sequences = nullptr;
  Outcome* outcome = nullptr;
  Range<int>* key_ranges = nullptr;  // of each row of the dense problem
  AlibiRows alibi;

  ATTENTILE_HOST_DEVICE bool is_good(int sequence) const {
    return queries.holds(sequence) && keys.holds(sequence);
  }

  ATTENTILE_HOST_DEVICE void record_outcome(int good) const {
    *outcome = good == 0
                   ? Outcome{{}, {}, count > 0}
                   : Outcome{queries.tokens_of({0, good}), keys.tokens_of({0, good}), good < count};
  }

  // Moves `rows` past a sequence, and returns where that lies.
  ATTENTILE_HOST_DEVICE Sequence advance(Rows& rows, int index, int good) const {
    Sequence sequence{{{}, rows.queries}, {{}, rows.keys}, position};
    if (index < good) {
      sequence.queries.tokens = queries.tokens_of({index, index + 1});
      sequence.keys.tokens = keys.tokens_of({index, index + 1});
    }
    rows.queries += round_up(sequence.queries.tokens.size(), queries.tile_rows);
    rows.keys += round_up(sequence.keys.tokens.size(), keys.tile_rows);
    return sequence;
  }

  ATTENTILE_HOST_DEVICE void place(Rows& rows, int index, int good) const {
    Sequence sequence = advance(rows, index, good);
    const int excess = sequence.keys.tokens.size() - sequence.queries.tokens.size();
    if (!has_position) sequence.position = positions.present() ? positions.at(index, 0, 0) : excess;
    sequences[index] = sequence;
  }

  // Once every sequence is placed: describes a tile of queries, or if the index is past those, of
  // keys. `share` and `shares` split the tile's rows among threads.
  ATTENTILE_HOST_DEVICE void describe_tile(int index, int share, int shares) const {
    if (index >= queries.tiles) {
      index -= queries.tiles;
      if (share == 0) keys.owners[index] = sequence_at(find_owner(&Sequence::keys, index, keys));
      return;
    }
    const int number = find_owner(&Sequence::queries, index, queries);
    const Sequence owner = sequence_at(number);
    if (share == 0) queries.owners[index] = owner;
    for (int at = share; at < queries.tile_rows; at += shares) {
      const int row = index * queries.tile_rows + at;
      const bool real = !owner.queries.tokens_in(row, 1).empty();
      if (!real && queries.in_place) continue;
      const int dense_row = queries.in_place ? row + owner.queries.shift() : row;
      key_ranges[dense_row] = real ? keys_of(owner, row - owner.queries.first_row) : Range<int>{};
      if (alibi.query_offsets != nullptr) describe_alibi(owner, number, dense_row);
    }
  }

 private:
  // `count` for a tile past the last sequence.
  ATTENTILE_HOST_DEVICE int find_owner(Placed Sequence::*placed, int tile, const Side& side) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      if ((sequences[middle].*placed).end_row() > tile * side.tile_rows) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  ATTENTILE_HOST_DEVICE Sequence sequence_at(int number) const {
    return number < count ? sequences[number] : Sequence{};
  }

  ATTENTILE_HOST_DEVICE Range<int> keys_of(const Sequence& owner, int query) const {
    const Range<int64_t> own = band.keys_of(owner.position + query, owner.keys.tokens.size());
    const int first = keys.first_dense_row(owner.keys);
    return {first + static_cast<int>(own.begin), first + static_cast<int>(own.end)};
  }

  // The dense problem adds the position that all sequences have. An offset that is clamped puts
  // every key on one side of the query still, so the weights do not change.
  ATTENTILE_HOST_DEVICE void describe_alibi(const Sequence& owner, int number, int row) const {
    const int64_t offset = (has_position ? 0 : owner.position) + keys.first_dense_row(owner.keys) -
                           queries.first_dense_row(owner.queries);
    alibi.query_offsets[row] = static_cast<int32_t>(clamped<int64_t>(offset, INT32_MIN, INT32_MAX));
    if (alibi.slopes == nullptr) return;
    std::byte* target = alibi.slopes + int64_t{row} * alibi.heads * alibi.slope_bytes;
    for (int head = 0; head < alibi.heads; ++head) {
      for (int byte = 0; byte < alibi.slope_bytes; ++byte) {
        *target++ = number < count ? alibi.given.at(number, head, 0, byte) : std::byte{};
      }
    }
  }
};

}  // namespace attentile::varlen
