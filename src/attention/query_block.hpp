// What the GPU's backward kernels need to know of 64 queries, prepared once by a pass before them.
#pragma once

#include <cstdint>

#include "attention/packed/tile_map.hpp"
#include "base/key_range.hpp"
#include "base/strided.hpp"

namespace attentile {

// One copy brings a block into shared memory beside its queries, so the loop that uses it needs no
// geometry of its own. A weight is exp2((logit - reference) * log2(e) + shift).
struct alignas(16) QueryBlock {
  static constexpr int kQueries = 64;

  float shift[kQueries];
  float reference[kQueries];  // 0, and folded into the shift, unless that would lose precision
  float delta[kQueries];      // out . grad_out - grad_lse
  int32_t key_begin[kQueries];
  int32_t key_end[kQueries];

  Range<int32_t> seen;   // the bounding range of every query's keys
  Range<int32_t> plain;  // keys that every query sees; empty if any reference is not 0
  uint64_t blind;        // a bit for each query that exists but sees no key
  uint64_t unused;       // copies move multiples of 16 bytes
};

// Blocks are numbered by item, then head, then position. Those of packed sequences are numbered by
// head, and then as the tile map is.
struct BlockNumbering {
  varlen::TileOwners owners;
  int blocks_per_head;
  int heads;
  int queries;

  ATTENTILE_HOST_DEVICE RowSpan rows_of(int block) const {
    const int head = block / blocks_per_head;
    const int first = block % blocks_per_head * QueryBlock::kQueries;
    if (owners.present()) return owners.rows_from(head, first);
    return {head / heads, head % heads, first, queries - first};
  }

  // The same rows, as they lie in the tensors.
  ATTENTILE_HOST_DEVICE RowSpan tokens_of(int block) const {
    if (!owners.present()) return rows_of(block);
    return owners.tokens_from(block / blocks_per_head,
                              block % blocks_per_head * QueryBlock::kQueries);
  }
};

}  // namespace attentile
