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

// Blocks are numbered by item, then head, then position.
struct BlockNumbering {
  const varlen::Sequence* owners;  // for packed sequences, whose tile map has two blocks to a tile
  int blocks_per_head;
  int heads;
  int queries;

  ATTENTILE_HOST_DEVICE RowSpan rows_of(int block) const {
    const int head = block / blocks_per_head;
    const int own = block % blocks_per_head;
    const int first = own * QueryBlock::kQueries;
    if (owners == nullptr) return {head / heads, head % heads, first, queries - first};
    const Range<int> tokens = owners[own / 2].queries.tokens_in(first, QueryBlock::kQueries);
    return {0, head, tokens.begin, tokens.size()};
  }
};

}  // namespace attentile
