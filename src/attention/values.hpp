// Checks packed sequences' offsets, and a cache's lengths and pages, where the host can read them.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"

namespace attentile {

// How many of a cache's keys lie within the window of a sequence's queries.
struct KeysInSight {
  int64_t longest = 0;
  double total = 0;
};

// Throws on the first bad value. Reads only those tensors and the query offsets.
KeysInSight check_values(const AttentionProblem& problem, const AttentionData& data);

}  // namespace attentile
