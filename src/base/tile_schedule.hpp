// The order in which a persistent grid takes the tiles of many heads.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"
#include "base/key_range.hpp"

namespace attentile {

// Heads go in sections small enough that what their tiles share stays in the L2 cache. Within a
// section every head's longest tile goes first, so that the grid ends on short ones. A section
// that is not full goes first of all, for the same reason.
struct TileSchedule {
  struct Tile {
    int item;
    int head;
    int rank;  // 0 for a head's longest tile
  };

  int batch_items = 0;
  int heads_per_item = 0;
  int tiles_per_head = 0;
  int heads_per_section = 1;
  // Puts one head of all batch items side by side, for when they share a bias.
  bool items_innermost = false;

  ATTENTILE_HOST_DEVICE int size() const { return batch_items * heads_per_item * tiles_per_head; }

  ATTENTILE_HOST_DEVICE Tile tile(int index) const {
    const int spare_heads = batch_items * heads_per_item % heads_per_section;
    int first_head = 0;
    int section_heads = spare_heads;
    if (index >= spare_heads * tiles_per_head) {
      index -= spare_heads * tiles_per_head;
      section_heads = heads_per_section;
      first_head = spare_heads + index / (section_heads * tiles_per_head) * section_heads;
      index %= section_heads * tiles_per_head;
    }
    const int head = first_head + index % section_heads;
    const int rank = index / section_heads;
    if (items_innermost) return {head % batch_items, head / batch_items, rank};
    return {head / heads_per_item, head % heads_per_item, rank};
  }
};

// The tile that a block takes in a given round if no counter hands them out. Going back and forth
// over the blocks evens out lengths that fall steadily.
ATTENTILE_HOST_DEVICE int dealt_tile(int round, int block, int blocks) {
  return round * blocks + (round % 2 == 0 ? block : blocks - 1 - block);
}

// Query tiles are counted from the last query. Under a causal mask that is longest first, and the
// one tile that is not full is the one with the least to do.
ATTENTILE_HOST_DEVICE Range<int> query_tile(int rank, int tile_size, int queries) {
  const int end = queries - rank * tile_size;
  return {larger(end - tile_size, 0), end};
}

// Tiles of scores along each axis of a launch.
struct ScoreTiles {
  int items = 1;
  int heads = 1;
  int queries = 1;
  int keys = 1;

  ATTENTILE_HOST_DEVICE int64_t count() const { return int64_t{items} * heads * queries * keys; }

  // The place of the index-th tile.
  ATTENTILE_HOST_DEVICE ScoreTiles at(unsigned index) const {
    const auto take = [&](unsigned size) {
      const unsigned place = index % size;
      index /= size;
      return static_cast<int>(place);
    };
    const int key = take(static_cast<unsigned>(keys));
    const int query = take(static_cast<unsigned>(queries));
    const int head = take(static_cast<unsigned>(heads));
    return {static_cast<int>(index), head, query, key};
  }
};

}  // namespace attentile
