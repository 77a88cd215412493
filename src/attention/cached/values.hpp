// Checks a cache's lengths and page numbers, where the host can read them.
#pragma once

#include <cstdint>

#include "attention/cached/problem.hpp"

namespace attentile {

// How many keys lie within the window of a sequence's queries.
struct KeysInSight {
  int64_t longest = 0;
  double total = 0;
};

// Throws on the first bad value. `query_offsets` is null if the problem has none.
KeysInSight check_values(const AttentionProblem& problem, const CacheIndex& index,
                         const void* query_offsets);

}  // namespace attentile
