// A valid call of attention to listed keys, as every back end sees it.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"

namespace attentile {

// Each block of queries has one list of blocks of keys for each head of the lists.
struct ListShape {
  Layout indices;             // head of the lists, block of queries, entry; int32 or int64
  int64_t heads = 0;          // divides the query heads, and is at least 1 if they are
  int64_t entries = 0;        // of each list, void ones included; may be 0
  int64_t block_queries = 1;  // at least 1, and no more than the queries unless there are none
  int64_t block_keys = 1;     // likewise
};

// `dense` is the same call without the lists. Its query layout and key source are both dense, and
// it has no window, bias, ALiBi, dropout or weights. The batch strides of the indices follow its
// batch axes.
struct SparseAttentionProblem {
  AttentionProblem dense;
  ListShape lists;

  int64_t query_blocks() const { return ceil_div(dense.queries, lists.block_queries); }
  int64_t key_blocks() const { return ceil_div(dense.keys, lists.block_keys); }
  // How many neighbouring query heads share their keys, values and lists, if there are heads.
  int64_t group_heads() const {
    return std::gcd(dense.group_heads(), dense.query_heads / lists.heads);
  }
};

struct SparseAttentionData {
  AttentionData dense;
  const void* indices = nullptr;
};

}  // namespace attentile
