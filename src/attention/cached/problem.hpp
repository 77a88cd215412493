// A valid call of attention over a cache, as every back end sees it.
#pragma once

#include "attention/cached/cache_index.hpp"
#include "attention/problem.hpp"
#include "base/layout.hpp"

namespace attentile {

// The attention has one batch axis, and as many keys as a sequence has room for. Its k and v are
// the caches, whose batch stride is that of their pages if they have any.
struct CacheProblem {
  AttentionProblem attention;
  CacheIndex index;  // without its pointers
  Layout new_k;
  Layout new_v;

  int64_t sequences() const { return attention.batch.sizes[0]; }
};

struct CacheData {
  AttentionData attention;
  CacheIndex index;
  const void* new_k = nullptr;
  const void* new_v = nullptr;
};

// A sequence as the GPU's dense kernels take it: a key range and a query offset.
struct PrefillSequence {
  int32_t key_begin;
  int32_t key_end;
  int32_t query_offset;
};

}  // namespace attentile
