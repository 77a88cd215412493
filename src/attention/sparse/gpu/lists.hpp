// The lists of a call, and their inverse, as one launch sees them.
#pragma once

#include <cstdint>

#include "base/divisor.hpp"
#include "base/key_range.hpp"
#include "base/strided.hpp"

namespace attentile::cuda::listed {

// The caller's own indices, which may have any strides.
struct Lists {
  static constexpr int kVoid = -1;
  // A kernel skips such an entry and raises the alarm. The exact route then makes its rows NaN.
  static constexpr int kPastTheEnd = -2;

  const void* data = nullptr;
  RowStrides strides;  // item, head of the lists, block of queries
  int64_t column = 0;
  bool wide = false;  // int64
  int entries = 0;
  int query_blocks = 0;
  int key_blocks = 0;
  Divisor block_queries;
  Divisor block_keys;
  Divisor heads_served;  // the query heads of each head of the lists

  // `head` is a query head.
  ATTENTILE_HOST_DEVICE int64_t list_of(int item, int head, int query_block) const {
    return strides.offset(item, heads_served.divide(head).quotient, query_block);
  }

  // A block of keys, kVoid or kPastTheEnd.
  ATTENTILE_HOST_DEVICE int block_at(int64_t list, int entry) const {
    const int64_t offset = list + entry * column;
    const int64_t block = wide ? static_cast<const int64_t*>(data)[offset]
                               : static_cast<const int32_t*>(data)[offset];
    if (block < 0) return kVoid;
    return block < key_blocks ? static_cast<int>(block) : kPastTheEnd;
  }

  ATTENTILE_HOST_DEVICE int positions() const { return entries * block_keys.value(); }

  // The same for a single key. In a short last block it may lie past the last key.
  ATTENTILE_HOST_DEVICE int key_at(int64_t list, int position) const {
    const auto [entry, key] = block_keys.divide(position);
    const int block = block_at(list, entry);
    return block < 0 ? block : block * block_keys.value() + key;
  }
};

// A block of queries appears once for each time that it lists a block of keys, whether or not it
// sees any of them. The blocks of queries are in ascending order.
struct InverseLists {
  // Item, head of the lists, block of keys: its part of the two arrays below.
  Strided<const Range<int64_t>> runs;
  const int32_t* query_blocks = nullptr;
  const int32_t* entries = nullptr;  // where in its list; only with reads_inverse_entries
};

}  // namespace attentile::cuda::listed
