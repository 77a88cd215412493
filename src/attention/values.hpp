// Checks packed sequences' offsets, and a cache's lengths, pages and scales, where the host can
// read them.
#pragma once

#include <cstdint>

#include "attention/cached/cache_index.hpp"
#include "attention/problem.hpp"

namespace attentile {

// Throws on the first bad value. Reads only those tensors and the query offsets.
void check_values(const AttentionProblem& problem, const AttentionData& data);

// The keys of a cache that lie within the window of a sequence's queries.
Range<int64_t> keys_in_sight(const AttentionProblem& problem, const AttentionData& data,
                             const GivenCacheIndex& index, int64_t item);

}  // namespace attentile
